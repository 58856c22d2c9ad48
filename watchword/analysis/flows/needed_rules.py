"""Works out which Allow rules a flow log calls for. policy_writer.py turns them into YAML.

A flow here is one principal (a ServiceAccount, a foreign identity, a node, a DNS name or an address) connecting to
another on one port. The log is first reduced to the latest record of each flow between each pair of pods, in each
direction, since policy may have changed while it was recorded. Each record then has one of three results:

- It needs no rule, because it is allowed with no policy's help, as most egress is.
- It needs a rule, because it works today but would be denied for lack of an Allow once audit mode is enforced.
  SuggestOptions can widen this to flows that are denied today, or that are already allowed.
- It is an omission, and is listed with its reason. A missing rule is an outage, so no flow is dropped silently.

A needed rule may carry doubts, which become REVIEW comments. They mark a rule that rests on weak evidence, such as an
address instead of a certificate, or that admits more than the log showed.

Two things are added that the log does not show. If a receiver's line is lost, but the sender logged that its tunnel
connected, the ingress record is inferred from the sender's. And with `egress`, every pod is allowed the cluster's DNS,
for the reasons in dns.py.

A flow of the lasting record is read as a log line is, with its workloads in place of pods. A tenant's record does not
name a server in another namespace, so an egress rule names the Service that was dialled.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from enum import IntEnum
from ipaddress import ip_address, ip_network
from typing import NamedTuple, Self

from msgspec.structs import replace

from policy.addresses import Network
from policy.flow import Direction
from policy.objects import STATIC_ACCOUNT
from policy.ports import Protocol
from policy.rules import Tier
from policy.steps import Step, opened_by
from watchword.analysis.domain_names import parse_domain_name
from watchword.analysis.flows import dns
from watchword.analysis.flows.record import LoggedAccount, LoggedAnswer, LoggedEnd, LogRecord
from watchword.analysis.flows.recorded import SummedLine
from watchword.wording import some_of

_MOST_USUAL_PORTS = 10  # a peer that uses more of one ServiceAccount's ports may be scanning them
_NODE_NETWORK_BITS = {4: 24, 6: 64}  # the default length of a node's podCIDR, by IP version


class SuggestOptions(NamedTuple):
    """The flags of `watchword suggest`."""

    namespaces: Collection[str] = ()
    egress: bool = False
    include_denied: bool = False
    include_allowed: bool = False
    denied_egress: bool = False  # `include_denied` covers egress too, even without `egress`


class PeerKind(IntEnum):
    """The ways in which a suggested rule can name its peer. Rules are sorted by this, with identities first."""

    ACCOUNT = 0
    FOREIGN = 1
    NODES = 2
    ADDRESS = 3
    SERVICE = 4  # the cluster's DNS, or a server that a tenant's record does not name
    DOMAIN_NAME = 5


# A log does not say whether a flow came by a node port, so every rule for an anonymous client gets one of these.
_SNAT_DOUBTS = {
    PeerKind.NODES: [
        "SNAT: behind a node port, load balancer or external IP, this admits anyone who enters by another node",
        "SNAT: but no one who enters by the pod's own node. For a public port, write group: Anonymous",
    ],
    PeerKind.ADDRESS: [
        "SNAT: behind a node port, load balancer or external IP, a client matches only if it enters by the pod's node",
        "SNAT: by any other it has that node's address, unless the Service has externalTrafficPolicy: Local",
    ],
}


class SuggestedPeer(NamedTuple):
    """The peer of a suggested rule."""

    kind: PeerKind
    value: LoggedAccount | str

    @classmethod
    def of(cls, end: LoggedEnd) -> Self:
        """The narrowest peer that will keep matching this end: its identity if it has one."""
        if end.account:
            return cls(PeerKind.ACCOUNT, end.account)
        if end.service:
            return cls(PeerKind.SERVICE, end.service)
        if end.identity:
            return cls(PeerKind.FOREIGN, end.identity)
        if end.node:
            return cls(PeerKind.NODES, "nodes")
        name = end.domain_name and parse_domain_name(end.domain_name)  # DNS has names that no rule can, such as `db`
        return cls(PeerKind.DOMAIN_NAME, name) if name else cls(PeerKind.ADDRESS, end.address)


class NeededRule(NamedTuple):
    """One Allow that is needed, for one peer and one port."""

    subject: LoggedAccount  # with an empty name for every pod of the namespace
    direction: Direction
    peer: SuggestedPeer
    protocol: Protocol
    port: int  # zero for a Service's target ports, whichever they are
    plaintext: bool  # the rule must say allowPlaintext


class Omission(NamedTuple):
    """A flow that gets no rule, and why."""

    reason: str
    flow: str


class NeededRules(NamedTuple):
    """The result of reading a log."""

    doubts: dict[NeededRule, set[str]]  # every needed rule, with what a person should check before applying it
    omissions: list[Omission]


def find_needed_rules(lines: Iterable[LogRecord], wishes: SuggestOptions) -> NeededRules:
    """Sort a log's flows into needed rules and omissions. `wishes` holds the command's flags."""
    log = LogFacts()
    for line in lines:
        log.add(line)
    return rules_needed_by(log, wishes)


def rules_needed_by(log: "LogFacts", wishes: SuggestOptions) -> NeededRules:
    """The same as `find_needed_rules`, for lines that have all been added to `log`."""
    log.finish()
    doubts: dict[NeededRule, set[str]] = defaultdict(set)
    granted: dict[tuple[Direction, str], set[NeededRule]] = defaultdict(set)
    omitted: list[tuple[LogRecord, str]] = []
    for line, inferred in log.latest_records():
        assert line.subject.account
        if (wishes.namespaces and line.subject.account.namespace not in wishes.namespaces) or _needs_no_rule(
            line, inferred
        ):
            continue
        reason = _reason_to_omit(line, log, wishes, inferred)
        if reason:
            omitted.append((line, reason))
        else:
            assert line.protocol
            peer, ingress = SuggestedPeer.of(line.peer), line.direction is Direction.INGRESS
            # An ambient client shows a certificate to every enrolled pod, and no other pod demands one.
            plaintext = ingress and line.plaintext and _has_identity(line.peer) and not line.peer.ambient
            port = 0 if line.peer.service else line.destination.port
            need = NeededRule(line.subject.account, line.direction, peer, line.protocol, port, plaintext)
            needs = [need]
            if not ingress and dns.is_dns(line):
                # `_dns_needs` allows the cluster's own servers to the whole namespace. Any other gets both protocols.
                in_namespace = dns.is_cluster_dns(line) and line.verdict == "allow"
                needs = [] if in_namespace else [need._replace(protocol=rule) for rule in dns.PROTOCOLS]
            for protocol in needs:
                doubts[protocol].update(_doubts(line, protocol, log, inferred))
            granted[line.direction, _flow(line)].update(needs)

    if wishes.egress:
        doubts |= _dns_needs(log, wishes)

    for need in _like_a_scan(doubts):
        doubts[need].add(f"this peer used over {_MOST_USUAL_PORTS} ports, as a scan would, and UDP shows no closed one")

    # A rule names ServiceAccounts, so a flow that was left out for one pair of pods may have got one through another.
    omissions = set()
    for line, reason in omitted:
        for_other_pods = granted[line.direction, _flow(line)]
        if not for_other_pods:
            answer = _denial(line) or line
            omissions.add(Omission(reason, _flow(line) + (f" ({answer.reason})" if answer.policy else "")))
        elif line.verdict == "deny":
            for need in for_other_pods:
                doubts[need].add("between other pods of the same identities, this was denied")
    return NeededRules(dict(doubts), sorted(omissions))


class LogFacts:
    """What a log shows. Its memory grows with the number of different flows, and not with the log's length."""

    def __init__(self) -> None:
        self._latest: dict[tuple[object, ...], LogRecord] = {}  # by direction, pair of ends and flow
        self._worked: set[tuple[Direction, str]] = set()  # the flows that connected at least once
        self._sent: dict[str, LogRecord] = {}  # the flows that a sender logged as connected to a pod under mTLS
        self._received: set[str] = set()  # the flows that a receiver logged
        self._federated: set[str] = set()  # the addresses that are not pods', but spoke mTLS
        self.pod_addresses: set[str] = set()  # the addresses that are probably in the pod networks
        self.names_at = defaultdict[str, set[str]](set)  # the DNS names that any line gives an address
        self.pod_networks: set[Network] = set()

    def finish(self) -> None:
        """Draw the conclusions that need every line."""
        self._drop_lines_named_later()
        self.pod_addresses -= self._federated
        self.pod_networks = set(map(_network_around, self.pod_addresses))

    def add(self, line: LogRecord) -> None:
        if line.predates_enrolment:  # it will be under mTLS when it is made again
            line = replace(line, mtls=True)
        if line.destination.domain_name and dns.is_dns(line):
            # A resolver is allowed by its address, since a pod must reach it before it can look any name up.
            line = replace(line, destination=replace(line.destination, domain_name=None))
        flow, key = _flow(line), _key(line)
        self._latest[key] = max(self._latest.get(key, line), line, key=_recency)
        if line.destination.domain_name and line.destination.address:
            self.names_at[line.destination.address].add(line.destination.domain_name)
        if line.went_through:
            self._worked.add((line.direction, flow))
        if line.direction is Direction.INGRESS:
            self._received.add(flow)
        elif line.mtls and line.went_through and line.destination.pod:
            self._sent[flow] = line
        if isinstance(line, SummedLine):  # the record has no pod's address, and does not say what decided
            return
        # The proxy decides on an incoming connection only if it comes from the pod networks or from a federated one. So
        # an address that the proxy logged, and that is neither a node's nor federated, is in the pod networks.
        by_proxy = line.direction is Direction.INGRESS and line.by != "table"
        for end in (line.source, line.destination):
            if line.mtls and not end.pod:
                self._federated.add(end.address)
            elif end.pod or (by_proxy and not (end.node or end.federated)):
                self.pod_addresses.add(end.address)

    def _drop_lines_named_later(self) -> None:
        """A look-up from before the audit began is not seen, so the first lines for an address may lack its name."""
        for line in [line for line in self._latest.values() if line.destination.domain_name]:
            key = _key(replace(line, destination=replace(line.destination, domain_name=None)))
            if key in self._latest and self._latest[key].time <= line.time:
                del self._latest[key]

    def latest_records(self) -> Iterable[tuple[LogRecord, bool]]:
        """Each flow's latest record, and whether it is inferred from the sender's, as the receiver's is lost."""
        yield from ((line, False) for line in self._latest.values())
        for flow in self._sent.keys() - self._received:
            yield replace(self._sent[flow], direction=Direction.INGRESS, audit=None), True

    def ever_worked(self, line: LogRecord) -> bool:
        return (line.direction, _flow(line)) in self._worked


def _dns_needs(log: LogFacts, options: SuggestOptions) -> dict[NeededRule, set[str]]:
    """Rules that let every pod use the usual DNS Service, and each cluster DNS server that any pod was seen to."""
    lines = [line for line, inferred in log.latest_records() if not inferred]
    sent = (line for line in lines if line.direction is Direction.EGRESS)
    queries = [line for line in sent if line.verdict == "allow" and dns.is_cluster_dns(line)]
    servers: dict[tuple[SuggestedPeer, int], set[str]] = {
        (SuggestedPeer.of(line.peer), 0 if line.peer.service else line.peer.port): set()
        if line.peer.account or line.peer.service
        else {"anonymous: a DNS cache on the node"}
        for line in queries
        if line.peer.service != dns.USUAL_SERVICE and (line.peer.account or line.peer.address not in log.pod_addresses)
    }
    if not any(line.peer.principal.startswith(f"{dns.OPENSHIFT}/") for line in queries):
        guess = f"no pod was seen to use the cluster's DNS, so check that its Service is {dns.USUAL_SERVICE}"
        servers[SuggestedPeer(PeerKind.SERVICE, dns.USUAL_SERVICE), dns.PORT] = set() if queries else {guess}
    namespaces = options.namespaces or {line.subject.account.namespace for line in lines if line.subject.account}
    return {
        NeededRule(LoggedAccount(namespace, ""), Direction.EGRESS, peer, protocol, port, False): set(doubts)
        for namespace in namespaces
        for (peer, port), doubts in servers.items()
        for protocol in dns.PROTOCOLS
    }


def _like_a_scan(needs: Collection[NeededRule]) -> list[NeededRule]:
    ports = Counter((need.subject, need.direction, need.peer) for need in needs)
    return [need for need in needs if ports[need.subject, need.direction, need.peer] > _MOST_USUAL_PORTS]


def _recency(line: LogRecord) -> tuple[object, ...]:
    return line.time, line.verdict, line.mtls, line.audit is None  # the rest breaks ties, whatever the lines' order


def _key(line: LogRecord) -> tuple[object, ...]:
    """It includes the pods, since a policy that selects by label may treat one ServiceAccount's differently."""
    return line.direction, line.source.name, line.destination.label, _flow(line)


def _flow(line: LogRecord) -> str:
    return f"{line.source.principal} -> {line.destination.principal} {line.port}"


def _needs_no_rule(line: LogRecord, inferred: bool) -> bool:
    """Whether it is allowed with no policy's help, as most egress is, and a node's traffic to its own pods."""
    if line.denied_by_destination and not _denial(line):
        # If the server is named, its own side of the flow says what is needed.
        return not line.peer.withheld
    if line.direction is Direction.EGRESS and line.step is Step.DEFAULT:
        return line.verdict == "allow" and line.audit is None
    return not inferred and line.step in (Step.SELF, Step.NODE)


def _reason_to_omit(line: LogRecord, log: LogFacts, options: SuggestOptions, inferred: bool) -> str | None:
    """Why this record gets no rule, in words for the user. None if it gets one."""
    denial = _denial(line)
    if line.denied_by_destination and not denial:
        return "denied by the destination; only the owners of its namespace can allow it"
    if line.verdict == "deny" and not options.include_denied:
        return "denied today; see --include-denied"
    if denial and Tier.IDENTITY not in opened_by(denial.step, denial.rule):
        return "no Allow can open what a Deny or a NetworkPolicy closes"
    if not (denial or inferred or options.include_allowed):
        if line.step is Step.DEFAULT and isinstance(line, SummedLine):  # the record has unaudited pods' flows too
            return "it was last seen while not audited, or a policy in mode Audit allows it; see --include-allowed"
        if (
            line.step is Step.DEFAULT
        ):  # no enforced policy allows it, so one in mode Audit must, or there would be a finding
            return "only a policy in mode Audit allows it; set that to Enforce first, or see --include-allowed"
        return "already allowed; see --include-allowed"
    if line.on_hbone_port and line.mtls and (line.source.ambient or line.destination.ambient):
        return "it is an HBONE link, whose true ports were never seen; allow the ports that the server has"
    if line.direction is Direction.EGRESS and not (
        options.egress or (options.denied_egress and line.verdict == "deny")
    ):
        return "the sender's egress needs a rule; see --egress"
    if reason := _what_the_record_lacks(line):
        return reason
    if line.protocol is None or line.destination.port == 0:
        return "it has no port, as with ICMP, so only a rule for every port would allow it"
    if line.verdict == "allow" and not (inferred or log.ever_worked(line)):
        return "it never connected, so the port is probably closed"
    if line.mtls and not (_has_identity(line.peer) or line.peer.service):
        return "the federated server never showed its identity, and no cidr matches one; allow it by spiffeID"
    if SuggestedPeer.of(line.peer).kind is PeerKind.ADDRESS and line.peer.address in log.pod_addresses:
        return (
            "the address is in the pod networks (a pod that was gone or not yet known, or a node's own),"
            " or in a TrustDomain's, with no certificate"
        )
    return None


def _what_the_record_lacks(line: LogRecord) -> str | None:
    """Why a flow of the lasting record says too little for a rule. None if it says enough, as a log line does."""
    if not isinstance(line, SummedLine):
        return None
    if line.peer.withheld and not line.peer.service:
        return "the record does not name this server outside the namespace, and no Service was dialled"
    if line.peer.unnamed:
        return "there were too many peers for the record to name them all"
    if line.protocol and not line.destination.port:
        return "there were too many ports for the record to keep them apart, as in a scan"
    if any(end.account and end.account.name == STATIC_ACCOUNT for end in (line.source, line.destination)):
        return "a static pod has no ServiceAccount that a rule could name"
    if SuggestedPeer.of(line.peer) == (PeerKind.ADDRESS, ""):
        return "no rule can have that DNS name, and the record lacks its address"
    return None


def _has_identity(end: LoggedEnd) -> bool:
    return bool(end.account or end.identity)


def _denial(line: LogRecord) -> LoggedAnswer | None:
    """The answer that would deny it once audit mode is enforced, or else the one that denies it today, if any."""
    return next((answer for answer in (line.audit, line) if answer and answer.verdict == "deny"), None)


def _doubts(line: LogRecord, need: NeededRule, log: LogFacts, inferred: bool) -> Iterable[str]:
    """What a person should check before applying the rule for this record."""
    if line.verdict == "deny":
        yield "this is denied today"
    if inferred:
        yield "only the sender logged this, so another policy may allow it already"
    if line.peer.service:
        yield "this covers the Service's endpoints on all its target ports. Their own policies must allow it too"
    if need.plaintext:
        yield "plaintext: the peer is known only by its address. Enrol it, then remove allowPlaintext"
    if line.on_hbone_port and line.plaintext:
        yield "HBONE: between two ambient pods, this opens every TCP port. Add the true ports before either is enrolled"
    if need.direction is Direction.INGRESS and dns.is_cluster_dns(line):
        yield "DNS: this leaves out the pods and the protocol that the log does not show. Allow DNS to every pod"
    if need.direction is Direction.EGRESS and need.peer.kind is PeerKind.ADDRESS and dns.is_dns(line):
        yield "DNS: if every pod uses this server, as with a node's cache, allow it to the whole namespace"
    if need.peer.kind is PeerKind.NODES:
        yield "anonymous: this covers every node, and its hostNetwork pods"
    if need.direction is Direction.INGRESS and need.peer.kind in (PeerKind.NODES, PeerKind.ADDRESS):
        yield from _SNAT_DOUBTS[need.peer.kind]
    if need.peer.kind is PeerKind.ADDRESS:
        yield "anonymous: these addresses prove no identity, and may change hands"
        if need.direction is Direction.EGRESS and line.peer.address in log.names_at:
            names = some_of(sorted(log.names_at[line.peer.address]))
            yield f"other lines show this as {names}. If the pod looked that up before the audit, allow the name"
        if _network_around(line.peer.address) in log.pod_networks:
            yield "pods have addresses nearby, so this may be a pod that was gone or not yet known"
        elif isinstance(line, SummedLine) and not ip_address(line.peer.address).is_global:
            yield "the address is a private one, so this may be a pod that was gone or not yet known"


def _network_around(address: str) -> Network:
    """The podCIDR that the address would be in, if it were a pod's."""
    network = ip_network(address)
    return network.supernet(new_prefix=_NODE_NETWORK_BITS[network.version])
