"""The layout of a pod table: the node table's chains for one pod, on the hooks inside its own network namespace.

A CNI can move packets past the node's netfilter, but not past the pod's. The decision itself comes from the same
`ChainBuilder` as the node table's. Only the base chains around it differ:

    chain       hook, priority     packets
    arriving    prerouting, -110   from outside the pod, before its own DNAT: the ingress chains
    sent        output, 200        from the pod's sockets, after its own DNAT: the egress chains
    forwarded   forward, 0         from containers nested in the pod: the egress chains
    leaving     postrouting, 301   marked for loopback but routed out of the pod: they are dropped

Five things are special to a pod table:

- **First contact.** The member sets hold only the pods that this one has talked to, which the set `known` lists. A new
  flow with any other address in the pod networks is copied to the agent and dropped. The agent adds the peer and sends
  the packet again. While the agent is down, known peers go on and new ones wait.
- **Frontends.** A Service's address is translated only after it has left the pod. So the agent decides each frontend at
  first contact (policy/frontend_decision.py), and puts it in the set for its verdict.
- **Only a SYN is decided,** of all of TCP's packets. A pod may have had connections before it had a table, and
  conntrack cannot tell which end opened those. No connection can open without a SYN.
- **Blocked connections.** A peer can make conntrack forget a cut connection, and with it the label that stops it. So if
  the kernel cannot destroy the socket, the agent puts the connection in a set, whose packets get a reset.
- **Discarding.** A drop at the output hook would make `sendto()` fail, where a denial must be silent. So such a packet
  gets DISCARD_MARK, which routes it to loopback, where it is dropped. Conntrack has recorded it by then, so its entry
  gets the same mark, and does not count as established until some packet of it has been allowed.
"""

import copy
from collections.abc import Collection, Iterator
from enum import StrEnum
from functools import cached_property
from ipaddress import ip_address
from typing import NamedTuple

from msgspec.structs import replace

from policy.addresses import Address, AddressSet
from policy.cluster import Tiers
from policy.flow import Direction, Endpoint
from policy.frontends import Region
from policy.nftables import syntax
from policy.nftables.chains import ACCEPT, DROP, ChainBuilder, ChainInputs
from policy.nftables.flow_log import FLOW_LOG_GROUP, record_in_pod
from policy.nftables.hooks import CUT_LABEL
from policy.nftables.layout import Layout
from policy.nftables.members import LookedUp
from policy.nftables.probes import IS_PROBE
from policy.nftables.syntax import FAMILIES, NOT_SYN, RESET_RULES, SURELY_NOT_SYN, SYN, Family

POD_TABLE = "inet watchword_policy"

# Packet and conntrack marks. Like capture's, they exist only inside the pod.
DISCARD_MARK = 0x5757_0020
REVERSED_MARK = 0x5757_0021  # on an entry that a discarded packet made, and that the peer then opened a flow with
PROBE_MARK = 0x5757_0022  # on the self-test's probes, which must get as far as the node

# Conntrack labels, by which a flow is found again when policy changes.
DECIDED_LABEL = 116  # the table has decided this flow's first packet, so the entry has the true client
INTERNAL_LABEL = 117  # the flow has used an interface that stays within the pod
PROBED_LABEL = 113  # an incoming packet looked like a self-test's probe, so with no reply it is no real flow
_ANSWERED_LABEL = 114  # the table has allowed the flow, and it has had a reply

FIRST_CONTACT = "first_contact"  # the NFLOG prefix of a first contact, before its direction
# A scan of addresses costs the agent at most this many first contacts, for each pod and direction.
_MAX_FIRST_CONTACTS = "500/second burst 2000 packets"
_COPY_TO_AGENT = f"limit rate {_MAX_FIRST_CONTACTS} log group {FLOW_LOG_GROUP} prefix"

# Traffic on these stays within the pod, or is wrapped in packets that are decided on their way out.
_INTERNAL_KINDS = '{ "bridge", "tun", "wireguard" }'
_LINK_CONTROL = (
    "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert, nd-router-solicit, nd-router-advert } ip6 hoplimit 255",
    "icmpv6 type { mld-listener-query, mld-listener-report, mld2-listener-report }",
)
# What the pod's NAT redirects to a proxy of its own, as other meshes do, still shows the interface that it was sent to.
_ACCEPT_REDIRECTED = ("ct status dnat ip daddr 127.0.0.0/8 accept", "ct status dnat ip6 daddr ::1 accept")
_ICMP_NUMBERS = {4: 1, 6: 58}
_WITH_PORTS = "meta l4proto { tcp, udp, sctp }"


class FrontendVerdict(StrEnum):
    """What the agent has found a dialled address, protocol and port to be. Each has a set of that name."""

    ALLOWED = "allowed"
    REFUSED = "refused"
    DROPPED = "dropped"
    PLAIN = "plain"  # not a frontend, so the chains decide it like any address


class PodConnection(NamedTuple):
    """One of the pod's TCP connections, whichever end has opened it."""

    peer: Address
    peer_port: int
    own_port: int


class PodTableInputs(NamedTuple):
    """Everything that one pod's layout is built from."""

    subject: Endpoint | None  # None once the pod has finished or left the cluster, when all its traffic is dropped
    tiers: Tiers
    addresses: tuple[Address, ...]
    captured: bool
    held: AddressSet  # the pod networks
    observing: bool
    federated: AddressSet
    reachable: AddressSet
    own_node: AddressSet  # the addresses from which the pod's node sends to it
    frontends: tuple[Region, ...]  # these cover every frontend that the node translates
    capture_mark: int  # capture routes the packets with this mark to its listener, so they never leave the pod
    covers_ambient: bool = False  # a TrustDomain covers the cluster's ambient pods
    recording: bool = False  # copy allowed flows to the agent, for the flow record


class _Verdicts(NamedTuple):
    """How the chains of one direction let a packet pass, and how they stop it with no answer."""

    allow: str
    silence: str


_Builders = dict[tuple[Family, Direction], "_PodChainBuilder"]


def known_set(version: int) -> str:
    return f"known{version}"


def frontend_set(verdict: FrontendVerdict, version: int) -> str:
    return f"{verdict}_frontends{version}"


def lay_out_pod(inputs: PodTableInputs, blocked: Collection[PodConnection]) -> Layout:
    """Build every chain and set of one pod's table. The sets that follow the cluster are left empty."""
    layout = Layout(POD_TABLE)
    discarding = [
        "meta l4proto tcp drop",  # TCP ignores the error, and sends again later
        f"ct label & {CUT_LABEL} != {CUT_LABEL} ct mark set {DISCARD_MARK}",
        f"meta mark set {DISCARD_MARK} accept",
    ]
    discard = f"goto {layout.fixed_chain('discard', discarding)}"
    discarded_before = f"ct mark {DISCARD_MARK} ct state & related == 0"  # an ICMP error about a flow does not open it
    admit = f"goto {layout.fixed_chain('admit', [f'{discarded_before} ct mark set {REVERSED_MARK}', ACCEPT])}"
    let_out = f"goto {layout.fixed_chain('let_out', [f'{discarded_before} ct mark set 0', ACCEPT])}"
    verdicts = {
        Direction.INGRESS: _Verdicts(allow=_recorded(layout, inputs, Direction.INGRESS, admit), silence=DROP),
        Direction.EGRESS: _Verdicts(allow=_recorded(layout, inputs, Direction.EGRESS, let_out), silence=discard),
    }
    builders = _chain_builders(layout, inputs, verdicts)
    ingress = _decide(layout, inputs, Direction.INGRESS, verdicts[Direction.INGRESS], builders)
    egress = _decide(layout, inputs, Direction.EGRESS, verdicts[Direction.EGRESS], builders)

    arriving = [
        *_block(layout, blocked, Direction.INGRESS),
        *_accept_most(inputs, f"iif lo meta mark != {DISCARD_MARK} accept"),
        f"meta mark {DISCARD_MARK} drop",
        *_internal("iifkind"),
        ingress,
    ]
    sent = [
        *_block(layout, blocked, Direction.EGRESS),
        *_accept_most(inputs, "oif lo accept"),
        *_internal("oifkind"),
        *_ACCEPT_REDIRECTED,
        f"meta mark {inputs.capture_mark} accept",
        f"meta mark {PROBE_MARK} {IS_PROBE} accept",
        egress,
    ]
    # These marks route a packet to loopback, unless the pod has changed its routes or bound the socket to a link.
    misrouted = [f"meta mark {mark} oif != lo drop" for mark in (inputs.capture_mark, DISCARD_MARK)]
    leaving = [f"meta mark != 0 goto {layout.fixed_chain('marked', misrouted)}"]  # so most packets meet one rule
    layout.fixed_chain("arriving", arriving, "prerouting priority -110")
    layout.route_chain("sent", sent, "output priority 200")
    layout.fixed_chain("forwarded", [f"meta oifkind {_INTERNAL_KINDS} accept", egress], "forward priority 0")
    layout.fixed_chain("leaving", leaving, "postrouting priority 301")
    return layout.in_use()


def _recorded(layout: Layout, inputs: PodTableInputs, direction: Direction, allow: str) -> str:
    """The verdict for an allowed packet. What the pod's own node sends it, and the self-test's probes, are no flows."""
    if not inputs.recording:
        return allow
    families = [FAMILIES[version] for version in sorted({address.version for address in inputs.addresses})]
    unless = [IS_PROBE]
    for family in families if direction is Direction.INGRESS else ():
        if own_node := syntax.addresses(inputs.own_node, family):
            unless.append(f"{family.header} saddr {own_node}")
    return record_in_pod(layout, direction, families, unless, allow)


def _block(layout: Layout, blocked: Collection[PodConnection], direction: Direction) -> Iterator[str]:
    """The rules that stop these connections' packets in one direction. Most tables have none."""
    peer, own = ("s", "d") if direction is Direction.INGRESS else ("d", "s")
    chain = layout.fixed_chain("blocked", [*RESET_RULES, DROP])
    for version, family in FAMILIES.items():
        if elements := [" . ".join(map(str, each)) for each in blocked if each.peer.version == version]:
            key_type = f"{family.address_type} . inet_service . inet_service"
            name = layout.static_set(f"blocked{version}", key_type, elements)
            yield f"{family.header} {peer}addr . tcp {peer}port . tcp {own}port {name} goto {chain}"


def _accept_most(inputs: PodTableInputs, on_loopback: str) -> list[str]:
    """The rules that accept nearly every packet: those on loopback, and those of open flows.

    Each match costs every packet a function call in the kernel. So an open flow is known by one comparison of all its
    labels, which fails once it is cut. Few packets of a captured pod have those labels, so it goes without.

    A SYN is decided whatever its labels. It may have the entry of an earlier connection, which was reset.
    """
    if inputs.subject is None:
        return [on_loopback]
    answered = f"ct label == {DECIDED_LABEL} | {_ANSWERED_LABEL} {SURELY_NOT_SYN} accept"
    open_tcp = f"{NOT_SYN} ct label & {CUT_LABEL} != {CUT_LABEL} accept"
    has_answer = f"ct label == {DECIDED_LABEL} ct state established ct mark != {DISCARD_MARK}"
    if inputs.captured:
        return [on_loopback, open_tcp]
    return [answered, on_loopback, f"{has_answer} ct label set {_ANSWERED_LABEL}", open_tcp]


def _internal(kind: str) -> list[str]:
    on_internal = f"meta {kind} {_INTERNAL_KINDS}"
    return [f"{on_internal} ct label set {INTERNAL_LABEL}", f"{on_internal} accept"]


def _chain_builders(layout: Layout, inputs: PodTableInputs, verdicts: dict[Direction, _Verdicts]) -> _Builders:
    """Both IP versions are decided, since a pod with no address of one may still have one on a second interface."""
    if inputs.subject is None:
        return {}
    builders = {}
    for family in FAMILIES.values():
        own = (address for address in inputs.addresses if address.version == family.version)
        subject = replace(inputs.subject, address=next(own, ip_address("0.0.0.0" if family.version == 4 else "::")))
        chain_inputs = ChainInputs(
            subject,
            inputs.tiers,
            inputs.captured,
            inputs.held,
            inputs.observing,
            None,
            inputs.federated,
            inputs.reachable,
            covers_ambient=inputs.covers_ambient,
        )
        for direction in verdicts:
            builders[family, direction] = _PodChainBuilder(layout, chain_inputs, direction, verdicts[direction])
    return builders


def _decide(
    layout: Layout, inputs: PodTableInputs, direction: Direction, verdicts: _Verdicts, builders: _Builders
) -> str:
    """The verdict for a packet that crosses the pod's boundary in one direction."""
    allow, silence = verdicts
    if inputs.subject is None:
        return silence
    rules = [
        f"ct label {CUT_LABEL} goto {layout.fixed_chain(f'cut_{direction}', [*RESET_RULES, silence])}",
        f"{NOT_SYN} accept",
        f"meta l4proto != tcp ct state established,related ct mark != {DISCARD_MARK} accept",
        *(f"{match} accept" for match in _LINK_CONTROL),
        f"ct label set {DECIDED_LABEL}",
    ]
    for family in FAMILIES.values():
        rules += _decide_family(layout, inputs, direction, family, verdicts, builders)
    return f"goto {layout.fixed_chain(direction, [*rules, allow])}"


def _decide_family(
    layout: Layout,
    inputs: PodTableInputs,
    direction: Direction,
    family: Family,
    verdicts: _Verdicts,
    builders: _Builders,
) -> Iterator[str]:
    allow, silence = verdicts
    own = [address for address in inputs.addresses if address.version == family.version]
    builder = builders[family, direction]
    verdict = builder.verdict()
    peer = f"{family.header} {'saddr' if direction is Direction.INGRESS else 'daddr'}"
    held, own_node = syntax.addresses(inputs.held, family), syntax.addresses(inputs.own_node, family)
    is_unknown = f"{peer} {held} {peer} != {layout.static_set(known_set(family.version), family.address_type, ())}"
    needs_peers = held and any(
        not isinstance(each.criterion, LookedUp) for each in layout.in_use(verdict).members.values()
    )

    # If the peer's address passes to another pod, that one could use a datagram flow against the other direction's
    # policy. The agent ends such flows only for known peers, so it is told of this one. The packet does not wait.
    opposite = builders[family, direction.opposite]
    if held and not (needs_peers or inputs.observing) and opposite.can_deny:
        yield f'meta l4proto != tcp {is_unknown} {_COPY_TO_AGENT} "{FIRST_CONTACT} {direction} decided"'
    if verdict == allow:
        if direction is Direction.INGRESS:
            yield f"meta nfproto {family.name} {IS_PROBE} ct label set {PROBED_LABEL}"
        return
    meet = _first_contact(layout, direction, allow if inputs.observing else silence)

    # An ICMP error or reply that matches no tracked flow is dropped with no log line, as the node table does.
    yield f"ct state invalid meta l4proto {_ICMP_NUMBERS[family.version]} {ACCEPT if inputs.observing else silence}"
    if direction is Direction.INGRESS:
        yield f"meta nfproto {family.name} {IS_PROBE} drop"  # so that another pod's self-test is not logged as a flow
        if own_node:  # what a node sends its own pod always passes the node table, which decides it
            yield f"{peer} {own_node} {allow}"
    elif builder.can_deny and own:
        yield from _decide_frontends(layout, builder, inputs.frontends, family, meet)
    if family.version == 6 and builder.can_deny and not inputs.observing:
        yield f"{peer} fe80::/10 {silence}"  # policy knows a pod only by its pod address
    if needs_peers:
        yield f"{is_unknown} {meet}"
    # Capture holds these SYNs, and the proxy applies the whole order to them. Their sender has been met all the same,
    # so that a connection which the proxy lets pass in plaintext is reviewed when that sender changes.
    if direction is Direction.INGRESS and inputs.captured and held and own:
        yield f"{peer} {held} {family.header} daddr {syntax.addresses(AddressSet.of(own), family)} {SYN} accept"
    yield f"meta nfproto {family.name} {verdict}"


def _decide_frontends(
    layout: Layout, builder: "_PodChainBuilder", regions: tuple[Region, ...], family: Family, meet: str
) -> Iterator[str]:
    key, key_type = (
        f"{family.header} daddr . meta l4proto . th dport",
        f"{family.address_type} . inet_proto . inet_service",
    )
    rules = [
        f"{key} {layout.static_set(frontend_set(found, family.version), key_type, ())} {verdict}"
        for found, verdict in builder.frontend_verdicts().items()
    ]
    chain = layout.fixed_chain(f"frontends{family.version}", [*rules, meet])
    for addresses, ports in regions:
        if within := syntax.addresses(addresses, family):
            on_ports = f" th dport {syntax.any_of(ports)}" if ports else ""
            yield f"{family.header} daddr {within} {_WITH_PORTS}{on_ports} jump {chain}"


def _first_contact(layout: Layout, direction: Direction, then: str) -> str:
    """A verdict that copies the packet to the agent. One that the pod's own NAT has changed cannot be sent again."""
    rules = [
        f'ct status dnat {_COPY_TO_AGENT} "{FIRST_CONTACT} {direction} translated"',
        f"ct status dnat {then}",
        f'{_COPY_TO_AGENT} "{FIRST_CONTACT} {direction}"',
        then,
    ]
    return f"goto {layout.fixed_chain(f'{FIRST_CONTACT}_{direction}', rules)}"


class _PodChainBuilder(ChainBuilder):
    """The chains of one direction and IP version, without the rules that only make sense on the node."""

    def __init__(self, layout: Layout, inputs: ChainInputs, direction: Direction, verdicts: _Verdicts) -> None:
        super().__init__(layout, inputs, direction)
        self._allow, self._silence = verdicts

    @cached_property
    def can_deny(self) -> bool:
        return [*self._require_mtls(), *self._admin()] != [self._allow]

    def frontend_verdicts(self) -> dict[FrontendVerdict, str]:
        final = copy.copy(self)
        final._never_named = None  # no DNS name stands for a frontend
        return {
            FrontendVerdict.ALLOWED: self._goto("frontend", [*self._log_if_audited(), self._allow]),
            FrontendVerdict.REFUSED: final._refuse(),
            FrontendVerdict.DROPPED: final._drop(),
            FrontendVerdict.PLAIN: "return",
        }

    def _forbid_plaintext(self) -> list[str]:
        """A captured pod's plaintext to enrolled pods would have to go by a frontend, which is decided separately."""
        return [] if self._captured else super()._forbid_plaintext()

    def _leave_to_proxy(self) -> list[str]:
        """The base chain has done that."""
        return []
