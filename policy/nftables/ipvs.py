"""How the node table tells the packets that IPVS has translated from those that the node itself sends.

kube-proxy's IPVS mode and kube-router give the node every Service's address. A packet for one goes to the input hook,
where IPVS takes it at priority 99 and picks an endpoint. If that is the node itself, the packet carries on. Otherwise
IPVS sends it through the output hook, with its client's address, and it never meets the forward hook.

Nothing in such a packet shows where it has been. So the table labels each new flow at the input hook, just before IPVS.
A flow's first packet can have that label at the output hook only if IPVS has sent it there. The rules are the same on
every node, so there is nothing to detect, and no gap when IPVS starts.
"""

from collections.abc import Iterable

from policy.nftables.syntax import SYN

ARRIVED_LABEL = 115  # a conntrack label
HAS_ARRIVED = f"ct label {ARRIVED_LABEL}"

# IPVS does not set conntrack's `dnat` status. A flow that has the label and leads to a pod is translated all the same.
TRANSLATED = ("ct status dnat", HAS_ARRIVED)
UNTRANSLATED = f"ct status & dnat == 0 ct label & {ARRIVED_LABEL} != {ARRIVED_LABEL}"

# These come after the node's own firewall, which thus still sees an invalid packet as invalid. If IPVS passed one on,
# conntrack would look at it again at the output hook, and could start a flow that has no label.
NOTE_ARRIVAL = ("ct state invalid notrack", f"ct label set {ARRIVED_LABEL}")

_HAS_SOCKET = "meta skuid != 4294967295"  # no user has this ID, and the match fails for a packet that no program sent


def divert_ipvs_packets(chain: str, accept_answered: Iterable[str]) -> list[str]:
    """The rules of a base chain at the output hook, which send IPVS's packets to `chain` and accept the node's own.

    An untracked packet can have no label, as when `net.ipv4.vs.conntrack` is 0. It counts as IPVS's if it could open a
    flow and no program on the node has sent it.
    """
    return [
        *accept_answered,
        f"{HAS_ARRIVED} goto {chain}",
        f"{_HAS_SOCKET} accept",
        f"ct state untracked meta l4proto {{ udp, sctp }} goto {chain}",
        f"ct state untracked {SYN} goto {chain}",
    ]
