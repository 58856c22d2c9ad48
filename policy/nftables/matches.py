"""Compiles one policy rule into nftables rules for one pod address. This is policy.matching, restated for the kernel.

An nftables rule can only say "and". So alternatives are kept as a list of expressions, and each combination of a peer's
expression and a port's becomes a rule. An empty list never matches, and an empty expression always does.
"""

from policy.addresses import AddressSet
from policy.flow import Direction, Endpoint
from policy.nftables import syntax
from policy.nftables.layout import Layout
from policy.nftables.members import AddressClass, AnyNamedPort, AnyPeer, Criterion, LookedUp
from policy.peers import ByIdentity, ByOwner, DomainName, Group, Networks, Peer, ServiceEndpoints
from policy.ports import NamedPort, Port, Protocol, resolve
from policy.rules import Policy, Rule

_ALWAYS = ""
_TCP = "meta l4proto tcp"
_NOT_TCP = "meta l4proto != tcp"


class Matcher:
    """Compiles rules for one subject and direction, and adds the sets that they need to a layout."""

    def __init__(self, layout: Layout, subject: Endpoint, direction: Direction) -> None:
        assert subject.pod is not None
        self._layout = layout
        self._enrolled = subject.enrolled
        self._pod = subject.pod.ref
        self._own_ports = subject.pod.ports
        self._ingress = direction is Direction.INGRESS
        self.family = syntax.FAMILIES[subject.address.version]
        self.peer_address = f"{self.family.header} {'saddr' if self._ingress else 'daddr'}"

    def statements(self, policy: Policy, rule: Rule, verdict: str) -> list[str]:
        """The nftables rules that give `verdict` to the packets that the rule matches.

        A rule with exceptions jumps to a chain of its own, from which the excepted peers return. Its verdict must then
        end in accept or drop, or the packet would return as well.
        """
        matches = self._matches(rule)
        if matches and rule.exceptions:
            excepted = [_join(match, "return") for match in self._peers(rule.exceptions)]
            verdict = f"jump {self._layout.chain('unless', [*excepted, verdict])}"
        comment = syntax.comment(f"{policy.ref.kind} {policy.ref} {rule.name}")
        return [_join(match, verdict, comment) for match in matches]

    def peer_in(self, criterion: Criterion, *, negated: bool = False) -> str:
        """An expression for whether the peer's address is in the criterion's set."""
        return _join(self.peer_address, "!=" if negated else "", self._layout.set_of(self.family, criterion))

    def _matches(self, rule: Rule) -> list[str]:
        if not (rule.demands_certificate and self._enrolled):
            return self._product(rule.peers, rule.ports)
        # Tunnels have been left to the proxy, so TCP that gets here has no certificate, and matches no identity.
        named = tuple(peer for peer in rule.peers if isinstance(peer, ByIdentity))
        others = tuple(peer for peer in rule.peers if not isinstance(peer, ByIdentity))
        return self._product(others, rule.ports) + self._product(named, rule.ports, with_tcp=False)

    def _product(self, peers: tuple[Peer, ...], ports: tuple[Port, ...] | None, *, with_tcp: bool = True) -> list[str]:
        on_ports = self._ports(ports, with_tcp) if peers else []
        return [_join(peer, port) for port in on_ports for peer in self._peers(peers) if _compatible(peer, port)]

    def _ports(self, ports: tuple[Port, ...] | None, with_tcp: bool) -> list[str]:
        if ports is None:
            return [_ALWAYS if with_tcp else _NOT_TCP]
        if self._ingress:
            ranges = resolve(ports, self._own_ports)
            return syntax.port_matches(port for port in ranges if with_tcp or port.protocol is not Protocol.TCP)
        # On egress a port's name means something else on each destination pod, so it takes a set.
        named = tuple(port for port in ports if isinstance(port, NamedPort))
        return syntax.port_matches(resolve(ports, ())) + ([self._target_in(AnyNamedPort(named))] if named else [])

    def _peers(self, peers: tuple[Peer, ...]) -> list[str]:
        if Group.ANYONE in peers:
            return [_ALWAYS]
        matches = [self._target_in(peer) for peer in peers if isinstance(peer, ServiceEndpoints)]
        by_owner = tuple(peer for peer in peers if isinstance(peer, ByOwner))
        if by_owner:
            matches.append(self.peer_in(AnyPeer(by_owner)))
        if names := tuple(peer for peer in peers if isinstance(peer, DomainName)):
            matches.append(self.peer_in(LookedUp(self._pod, names)))
        for anonymous_only in (False, True):
            blocks = (p.addresses for p in peers if isinstance(p, Networks) and p.anonymous_only is anonymous_only)
            networks = syntax.addresses(AddressSet.union(blocks), self.family)
            if networks:
                no_pod = self.peer_in(AddressClass.POD, negated=True) if anonymous_only else ""
                matches.append(_join(self.peer_address, networks, no_pod))
        if Group.ANONYMOUS in peers:
            matches.append(self.peer_in(AddressClass.POD, negated=True))
        if Group.PLAINTEXT in peers:
            # An enrolled pod's TCP to another is a tunnel. On ingress, tunnels have already been left to the proxy.
            tunnelled = self._enrolled and not self._ingress
            matches.append(_join(self.peer_in(AddressClass.ENROLLED, negated=True) if tunnelled else "", _TCP))
        return matches

    def _target_in(self, criterion: AnyNamedPort | ServiceEndpoints) -> str:
        """An expression for whether the peer's address, the protocol and the port are together in a set."""
        return f"{self.peer_address} . meta l4proto . th dport {self._layout.set_of(self.family, criterion)}"


class OwnNodeMatcher(Matcher):
    """Compiles rules for what a node sends its own pod.

    The peer is that node, whichever address it sends from, so peers are matched here and not in the kernel.
    """

    def __init__(self, layout: Layout, subject: Endpoint, node: Endpoint) -> None:
        super().__init__(layout, subject, Direction.INGRESS)
        self._node = node

    def _peers(self, peers: tuple[Peer, ...]) -> list[str]:
        named = (peer.matches(self._node) for peer in peers if isinstance(peer, ByOwner | Networks))
        if Group.ANYONE in peers or Group.ANONYMOUS in peers or any(named):
            return [_ALWAYS]
        return [_TCP] if Group.PLAINTEXT in peers else []


def _compatible(peer: str, port: str) -> bool:
    """Whether two expressions agree on the protocol. nftables rejects a rule that asks for two, as an error."""
    return not (peer.endswith(_TCP) and port.startswith(("udp", "sctp")))


def _join(*parts: str) -> str:
    return " ".join(part for part in parts if part)
