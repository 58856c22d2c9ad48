"""Sums up all that a cluster's rules can tell about a peer, as the bits of one integer.

A rule learns about a peer only by asking questions: does this selector match it, is it in this CIDR, on which ports is
it an endpoint of this Service, and which number does it give this named port? PeerBits collects the distinct questions
of all the rules, and gives a bit to each possible answer:

- A selector, an identity, a DNS name or a set of networks has one bit, which is set if it matches.
- A Service or a named port has a bit for each range of ports that it resolves to at any address.
- A Group has no bit of its own. It follows from whether the peer is enrolled, anonymous or federated.
- Two more bits say how the peer stands to Istio's ambient mesh, which sets how its TCP is carried.

`of` gives an endpoint's bits, and `mask` gives the bits that some rules look at. Two peers whose bits agree under that
mask get the same answers from those rules, on every port. So the evaluator can use `bits & mask` as the key of a cache,
and ask `decide` about only one of those peers.

Everything that a rule can match on must have a bit here. Otherwise peers that differ in it would share a cached
verdict.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from policy.addresses import Address
from policy.cluster import Cluster
from policy.flow import Endpoint
from policy.objects import Pod
from policy.peers import ByOwner, DomainName, Group, LocalIdentities, Networks, Peer, Pods, ServiceEndpoints
from policy.ports import NamedPort, PortRange, resolve
from policy.rules import Rule
from watchword.analysis.ambient_paths import has_ztunnel

# Something that a rule asks about an end. A Service or a named port is answered with ports, and the rest yes or no.
Question = Peer | NamedPort
_Matcher = ByOwner | Networks | DomainName

# These bits, with the one for each TrustDomain's networks, determine which proxies carry TCP and which Groups match.
_ENROLLED, _ANONYMOUS, _AMBIENT, _ZTUNNEL = 1, 2, 4, 8
_FIXED_BITS = _ENROLLED | _ANONYMOUS | _AMBIENT | _ZTUNNEL


class PeerBits:
    """Assigns a bit to each answer to the questions that these rules ask."""

    def __init__(self, cluster: Cluster, rules: Iterable[Rule]) -> None:
        self._trust_domain = cluster.trust_domain
        self._bits: dict[tuple[Question, PortRange | None], int] = {}
        self._masks = defaultdict[Question, int](int)  # all the bits of each question
        self._ports_at = defaultdict[Address, int](int)  # each address's bits for Services and named ports
        # The yes-or-no questions, each with its bit, by the one namespace that they are about. Others are under None.
        self._matchers = defaultdict[str | None, list[tuple[_Matcher, int]]](list)
        self._matchers_in: dict[str, list[tuple[_Matcher, int]]] = {}  # those worth trying, by namespace
        self._federated = [Networks(domain.networks) for domain in cluster.federation.domains]
        for question in dict.fromkeys([*self._federated, *questions_of(rules)]):
            if isinstance(question, ServiceEndpoints | NamedPort):
                for address, ports in _answers(cluster, question):
                    self._ports_at[address] |= self._bit(question, ports)
            elif not isinstance(question, Group):
                namespace = question.namespace if isinstance(question, Pods | LocalIdentities) else None
                self._matchers[namespace].append((question, self._bit(question, None)))

    def of(self, end: Endpoint) -> int:
        """The bits that are set for this endpoint."""
        matched = sum(bit for peer, bit in self._candidates(end) if peer.matches(end))
        anonymous = end.identity is None
        if end.federated and end.identity:
            matchers = (matcher for some in self._matchers.values() for matcher in some)
            local = ((peer, bit) for peer, bit in matchers if isinstance(peer, LocalIdentities))
            matched |= sum(bit for peer, bit in local if peer.names(end.identity, self._trust_domain))
            # Without mTLS, as on UDP, a foreign identity counts as Anonymous. So it also needs the bits of its address.
            matched |= self.of(replace(end, identity=None)) & ~_ANONYMOUS
        return matched | self._ports_at.get(end.address, 0) | mesh_bits(end) | _ANONYMOUS * anonymous

    def mask(self, questions: Iterable[Question]) -> int:
        """The bits that these questions look at, and those that determine mTLS and the Groups."""
        return _FIXED_BITS | sum(self._masks[question] for question in {*self._federated, *questions})

    def needed_by(self, rule: Rule) -> int | None:
        """The bits of which a peer needs at least one to match the rule. None if the rule may match any peer."""
        if any(isinstance(peer, Group) for peer in rule.peers):
            return None
        return sum(self._masks[peer] for peer in set(rule.peers))

    def _bit(self, question: Question, ports: PortRange | None) -> int:
        """The bit for this answer to this question. A new answer gets the next free one."""
        bit = self._bits.setdefault((question, ports), (_FIXED_BITS + 1) << len(self._bits))
        self._masks[question] |= bit
        return bit

    def _candidates(self, end: Endpoint) -> list[tuple[_Matcher, int]]:
        """The matchers worth trying on this end. Those about other namespaces are ruled out once per namespace."""
        namespace = end.pod.ref.namespace if end.pod else ""
        if namespace not in self._matchers_in:
            self._matchers_in[namespace] = [
                (peer, bit)
                for peer, bit in (*self._matchers[None], *self._matchers[namespace])
                if not isinstance(peer, Pods) or peer.matches_namespace(end)
            ]
        return self._matchers_in[namespace]


def mesh_bits(end: Endpoint) -> int:
    """The bits that say which proxy carries an endpoint's TCP."""
    return _ENROLLED * end.enrolled | _AMBIENT * end.ambient | _ZTUNNEL * has_ztunnel(end)


def questions_of(rules: Iterable[Rule]) -> Iterator[Question]:
    for rule in rules:
        yield from rule.peers
        yield from rule.exceptions
        yield from (port for port in rule.ports or () if isinstance(port, NamedPort))


def _answers(cluster: Cluster, question: ServiceEndpoints | NamedPort) -> Iterator[tuple[Address, PortRange]]:
    """Each address at which the Service or named port resolves, with the ports that it resolves to."""
    if isinstance(question, ServiceEndpoints):
        for address in cluster.endpoints_of(question.service):
            yield from ((address, ports) for ports in cluster.service_ports(question.service, address))
        return
    for pod in cluster.every(Pod):
        for ports in resolve([question], pod.ports):
            yield from ((address, ports) for address in pod.addresses if cluster.endpoint(address).pod is pod)
