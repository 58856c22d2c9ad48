"""Builds the whole layout, starting from the base chains: which packets policy applies to, and whose chains decide.

    chain           hook, priority   packets                          decided by
    from_pod        forward, -2      routed from a local pod          the sender's egress chains
    to_pod          forward, -1      routed to a local pod            the receiver's ingress chains
    before_ipvs     input, 97        to any of the node's addresses   nothing yet, since IPVS may translate them
    into_node       input, 101       from a local pod to the node     the sender's egress chains
    ipvs_from_pod   output, -5       sent on by IPVS, from a pod      the sender's egress chains
    ipvs_to_pod     output, -4       sent on by IPVS, to a pod        the receiver's ingress chains
    from_node       output, -2       from the node to a local pod     the receiver's chains for its own node

These hooks come after DNAT and before SNAT, so policy sees a Service's endpoint, and a local client's real address.
Egress and ingress have a base chain each because `accept` ends only the base chain that it is in. Between two pods of
one node, a packet that the sender's egress accepts must still pass the receiver's ingress.

Each path begins alike. A flow with CUT_LABEL is reset if it is TCP, and otherwise dropped. Any other flow that
has had a reply is accepted, so only a flow's first packets, and every SYN from a client, meet policy. A verdict map
then leads from the local pod's address to its chains, in one lookup however many pods there are. A packet that involves
no local pod is accepted. `_block` stops the cut connections that conntrack has forgotten.

`from_node` normally only enforces cuts, since a node may reach its own pods. Under `nodeTraffic: kubelet` it also
decides the flows that policy.nftables.kubelet has labelled as not the kubelet's.

policy.nftables.links adds the base chains that stop a pod from using another's address, and policy.nftables.probes the
rules for the self-test. policy.nftables.ipvs says how IPVS's packets are recognised.
"""

from collections.abc import Iterable

from policy.addresses import Address
from policy.cluster import Cluster
from policy.nftables.chain_cache import ChainCache, VerdictMap
from policy.nftables.chains import DROP
from policy.nftables.ipvs import NOTE_ARRIVAL, divert_ipvs_packets
from policy.nftables.kubelet import NOT_KUBELET_LABEL
from policy.nftables.layout import Layout
from policy.nftables.links import NEIGHBOUR_DISCOVERY, guard_links
from policy.nftables.node_facts import NodeFacts
from policy.nftables.probes import catch_probes, leave_own_probes_untracked
from policy.nftables.syntax import FAMILIES, NOT_SYN, RESET_RULES, SURELY_NOT_SYN, SYN, Family

# The conntrack label that the agent gives an open flow when its decision turns to deny. It is a label because CNIs
# compete for the bits of the conntrack mark.
CUT_LABEL = 119
_BLOCKED_SECONDS = 5 * 24 * 3600  # as long as conntrack keeps an idle connection
_MAX_BLOCKED = 100_000  # elements, of which a connection takes two, or four under NAT

# NodeLocal DNSCache turns connection tracking off for its port, so its answers belong to no established flow and have
# no label. Their questions have passed the pod's egress policy. No TCP connection can be opened through these rules.
_ACCEPT_CACHED_DNS = (
    "ct state untracked udp sport 53 accept",
    "ct state untracked tcp sport 53 tcp flags & (ack | rst) != 0 accept",
)

# The field of the IP header that holds the local pod's address.
_SUBJECT_FIELD = {VerdictMap.EGRESS: "saddr", VerdictMap.INGRESS: "daddr", VerdictMap.FROM_NODE: "daddr"}


def lay_out(cluster: Cluster, host: NodeFacts, pods: ChainCache) -> Layout:
    """Build every chain and set of the node's tables. `pods` supplies the chains of the local pods."""
    layout = Layout()
    layout.sets_timeouts = host.kernel.sets_timeouts
    maps = _verdict_maps(pods.lay_out(layout, host))
    local = {
        version: layout.static_set(f"local{version}", family.address_type, maps[VerdictMap.EGRESS, version])
        for version, family in FAMILIES.items()
    }
    cut = layout.fixed_chain("cut", [*RESET_RULES, DROP])
    enforce_cuts = f"ct label {CUT_LABEL} goto {cut}"
    block = [_block(layout, family) for family in FAMILIES.values()]
    accept_answered = _accept_answered(layout)
    preamble = [enforce_cuts, *accept_answered, *block, NEIGHBOUR_DISCOVERY]

    hairpins = [_accept_hairpin(layout, FAMILIES[version], maps[VerdictMap.EGRESS, version]) for version in FAMILIES]
    accept_kubelet = f"ct label & {NOT_KUBELET_LABEL} != {NOT_KUBELET_LABEL} accept"
    rules = {VerdictMap.EGRESS: [*hairpins], VerdictMap.INGRESS: [*hairpins], VerdictMap.FROM_NODE: [accept_kubelet]}
    rules[VerdictMap.FROM_NODE] += _ACCEPT_CACHED_DNS
    for (kind, version), verdicts in maps.items():
        family = FAMILIES[version]
        subject = f"{family.header} {_SUBJECT_FIELD[kind]}"
        set_timeouts = f'{subject} {local[version]} {SYN} ct timeout set "{family.timeouts_name}"'
        rules[kind] += [
            f"{subject} {local[version]} ct state invalid drop",
            *([set_timeouts] if layout.sets_timeouts else []),
            f"{subject} vmap {layout.verdict_map(f'{kind}{version}', family.address_type, verdicts)}",
            # A local pod's packet gets here only if it missed the map in the instant that its entry was replaced.
            f"{subject} {local[version]} drop",
        ]

    layout.fixed_chain("from_pod", [*preamble, catch_probes(layout), *rules[VerdictMap.EGRESS]], "forward priority -2")
    layout.fixed_chain("to_pod", [*preamble, *rules[VerdictMap.INGRESS]], "forward priority -1")

    drop_invalid = [f"{FAMILIES[version].header} saddr {name} ct state invalid drop" for version, name in local.items()]
    layout.fixed_chain("before_ipvs", ["iif lo accept", *preamble, *drop_invalid, *NOTE_ARRIVAL], "input priority 97")
    # No priority lies between IPVS and the input hook's SNAT. So if that has changed the source, conntrack supplies it.
    by_true_source = [
        f"ct status snat ct original {family.header} saddr vmap @{VerdictMap.EGRESS}{version}"
        for version, family in FAMILIES.items()
    ]
    into_node = ["iif lo accept", *preamble, *by_true_source, *rules[VerdictMap.EGRESS]]
    layout.fixed_chain("into_node", into_node, "input priority 101")
    for name, kind, priority in (("ipvs_from_pod", VerdictMap.EGRESS, -5), ("ipvs_to_pod", VerdictMap.INGRESS, -4)):
        decide = layout.fixed_chain(f"ipvs_{kind}", rules[kind])
        layout.fixed_chain(name, divert_ipvs_packets(decide, accept_answered), f"output priority {priority}")

    from_node = [*preamble, *rules[VerdictMap.FROM_NODE]] if cluster.kubelet_only else [enforce_cuts, *block]
    layout.fixed_chain("from_node", from_node, "output priority -2")
    leave_own_probes_untracked(layout)
    guard_links(layout, cluster, host, local)
    return layout


def blocked_set(version: int) -> str:
    """The set of the cut connections whose sockets the agent could not destroy. It has both directions of each."""
    return f"blocked{version}"


def _block(layout: Layout, family: Family) -> str:
    """The rule that resets a connection in `blocked_set` once conntrack has forgotten it, and with it its CUT_LABEL.

    Without it, the server's next packet would count as a new flow of its own. A new connection's SYN is not stopped.
    """
    blocked = layout.lasting_set(blocked_set(family.version), family.connection_type, _BLOCKED_SECONDS, _MAX_BLOCKED)
    ends = f"{family.header} saddr . tcp sport . {family.header} daddr . tcp dport"
    return f"ct state new {NOT_SYN} {ends} {blocked} goto cut"


def _accept_answered(layout: Layout) -> list[str]:
    """The rules that accept the packets of a flow that has had a reply, apart from a client's SYN.

    After a server's reset, conntrack keeps the entry for a while, and counts a SYN from the same port as established.
    That SYN opens a new connection, which policy may deny by now.
    """
    answered = "ct state established,related"
    unless_syn = layout.fixed_chain(
        "unless_syn", [f"ct state established ct direction original {SYN} return", "accept"]
    )
    return [f"{answered} {SURELY_NOT_SYN} accept", f"{answered} jump {unless_syn}"]


def _accept_hairpin(layout: Layout, family: Family, addresses: Iterable[str]) -> str:
    """The `self` step. A pod's packets to its own address cross the node when they go by way of a Service."""
    pairs = [f"{address} . {address}" for address in addresses]
    name = layout.static_set(f"itself{family.version}", f"{family.address_type} . {family.address_type}", pairs)
    return f"{family.header} saddr . {family.header} daddr {name} accept"


def _verdict_maps(verdicts: dict[Address, dict[VerdictMap, str]]) -> dict[tuple[VerdictMap, int], dict[str, str]]:
    """Regroup the addresses' entries by map and IP version."""
    return {
        (kind, version): {
            str(address): entries[kind]
            for address, entries in verdicts.items()
            if address.version == version and kind in entries
        }
        for kind in VerdictMap
        for version in FAMILIES
    }
