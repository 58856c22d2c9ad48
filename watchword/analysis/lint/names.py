"""What a manifest refers to but cannot use: names and selectors that match nothing, and roots that have expired."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from policy.objects import NAMESPACE_NAME_LABEL, Namespace, Ref, Service, TrustDomain
from policy.peers import Identity, LocalIdentities, Peer, Pods, ServiceEndpoints, TrustDomainPeer
from policy.readers.field import Field, FieldPath, closest
from policy.readers.network_policy import PEERS_KEY
from policy.rules import Policy, Tier
from policy.selectors import EVERYTHING, Operator
from watchword.analysis.lint.context import LintContext, LintWarning, rules_of
from watchword.analysis.lint.coverage import namespace_of
from watchword.wording import expiry_notice

# Every cluster has these, so their absence from the files is no mistake.
_BUILT_IN_NAMESPACES = {"default", "kube-system", "kube-public", "kube-node-lease"}
_BUILT_IN_SERVICES = {Ref("Service", "default", "kubernetes"), Ref("Service", "kube-system", "kube-dns")}
_NEAR_MISS = 0.75  # how alike two names must be, from 0 to 1, for one to be suggested for the other


def unresolved_names(survey: LintContext) -> Iterator[LintWarning]:
    names = _NameChecker(survey)
    for policy in survey.policies:
        for path, named in _named_in(policy, Field(survey.documents[policy.ref])["spec"]):
            fault = None if _may_live_elsewhere(survey, path, named) else names.fault_of(named)
            if fault:
                yield LintWarning(policy.ref, path, fault)


def expired_roots(survey: LintContext) -> Iterator[LintWarning]:
    for domain in survey.cluster.every(TrustDomain):
        notice = expiry_notice(domain.bundle, datetime.now(UTC))
        if notice:
            yield LintWarning(domain.ref, ("spec", "bundle"), notice)


def _may_live_elsewhere(context: LintContext, path: FieldPath, named: Peer) -> bool:
    """Whether this is a rule's peer that can match a workload of another cluster with the local trust domain."""
    is_local = isinstance(named, Identity) and named.id.trust_domain == context.cluster.trust_domain
    return context.shares_identities and path[1] != "subject" and (is_local or isinstance(named, LocalIdentities))


def _named_in(policy: Policy, spec: Field) -> Iterator[tuple[FieldPath, Peer]]:
    """Everything that the policy names or selects, in its subject and its rules, with the path of each field."""
    subject = spec["podSelector" if policy.tier is Tier.NETWORK else "subject"]
    listed = subject["serviceAccounts"].items() or subject["namespaces"].items() or [subject]
    yield from _with_paths(listed, policy.subject.any_of)
    excepted = [LocalIdentities(name) for name in policy.subject.except_namespaces]
    yield from _with_paths(subject["exceptNamespaces"].items(), excepted)
    for _, direction, number, rule in rules_of(policy):
        field, key = spec[direction.value].items()[number], PEERS_KEY[direction]
        # One entry of an admin policy holds several DNS names, and each of those is a peer.
        entries = [each for entry in field[key].items() for each in entry["domainNames"].items() or [entry]]
        yield from _with_paths(entries, rule.peers)
        yield from _with_paths(field[f"except{key.title()}"].items(), rule.exceptions)


def _with_paths(fields: list[Field], peers: Sequence[Peer]) -> Iterator[tuple[FieldPath, Peer]]:
    return zip((field.path for field in fields), peers, strict=False)


class _NameChecker:
    """Checks what policies name against the objects that are known."""

    def __init__(self, context: LintContext) -> None:
        self._context = context
        self._pods = [pod for workload in context.snapshot.workloads for pod in workload.pods]
        accounts = (Ref("ServiceAccount", pod.ref.namespace, pod.service_account) for pod in self._pods)
        self._existing = {*context.documents, *accounts}
        # Files that declare several Namespaces are taken to declare them all.
        self._lists_namespaces = context.whole or len(context.cluster.every(Namespace)) > 1

    def fault_of(self, peer: Peer) -> str | None:
        """A message if the peer matches nothing. None if it matches something, or if too little is known to say."""
        match peer:
            case LocalIdentities(namespace, None | "default"):
                return self._of_namespace(namespace)
            case LocalIdentities(namespace, str(account)):
                return self._of_object(Ref("ServiceAccount", namespace, account))
            case ServiceEndpoints(service) if self._context.whole or service not in _BUILT_IN_SERVICES:
                return self._of_object(service)
            case Identity(identity) if identity.trust_domain == self._context.cluster.trust_domain:
                if identity.service_account:
                    return self.fault_of(LocalIdentities(*identity.service_account))
                return "names no pod: a local identity's path is /ns/NAMESPACE/sa/SERVICE_ACCOUNT"
            case Identity(identity):
                return self._of_trust_domain(identity.trust_domain)
            case TrustDomainPeer(name) if name != self._context.cluster.trust_domain:
                return self._of_trust_domain(name)
            case Pods():
                return self._of_selectors(peer)
        return None

    def _of_trust_domain(self, name: str) -> str | None:
        known = [ref.name for ref in self._existing if ref.kind == "TrustDomain"]
        meant = closest(name, [*known, self._context.cluster.trust_domain], _NEAR_MISS)
        return None if name in known else self._missing(f"TrustDomain {name}", meant)

    def _of_namespace(self, name: str) -> str | None:
        known = self._context.namespaces | _BUILT_IN_NAMESPACES
        if name in known or self._context.listed:
            return None
        # One team's files may name a namespace that is declared elsewhere, so there only a likely typo is reported.
        meant = closest(name, [other for other in known if _may_be_typo(name, other)], _NEAR_MISS)
        return self._missing(f"namespace {name}", meant) if meant or self._lists_namespaces else None

    def _of_object(self, ref: Ref) -> str | None:
        if ref in self._existing:
            return None
        if ref.namespace not in self._context.namespaces or not self._context.knows(ref.namespace):
            return self._of_namespace(ref.namespace)
        siblings = [
            other.name for other in self._existing if (other.kind, other.namespace) == (ref.kind, ref.namespace)
        ]
        return self._missing(f"{ref.kind} {ref}", closest(ref.name, siblings))

    def _missing(self, what: str, meant: str | None) -> str:
        where = "the cluster" if self._context.whole or self._context.listed else "the manifests"
        return f"there is no {what} in {where}" + (f"; did you mean {meant}?" if meant else "")

    def _of_selectors(self, peer: Pods) -> str | None:
        by_name = (
            requirement for requirement in peer.namespaces.requirements if requirement.key == NAMESPACE_NAME_LABEL
        )
        for name in (
            name for requirement in by_name if requirement.operator is Operator.IN for name in requirement.values
        ):
            fault = self._of_namespace(name)
            if fault:
                return fault
        namespace = namespace_of(peer)
        everything = peer.pods == EVERYTHING and (namespace or peer.namespaces == EVERYTHING)
        if everything or not self._context.knows(namespace) or self._context.pods(peer):
            return None
        if any(
            pod.host_network and pod.ref.namespace == namespace and peer.pods.matches(pod.labels) for pod in self._pods
        ):
            return "selects only hostNetwork pods, which count as their nodes"
        if not (self._context.whole or self._context.listed) and self._is_served(peer):
            return None
        return f"selects no pod in namespace {namespace}" if namespace else "selects no pod"

    def _is_served(self, peer: Pods) -> bool:
        """Whether a Service selects such pods. If an operator makes them, the files may have only their Service."""
        return any(
            peer.pods.matches({requirement.key: requirement.values[0] for requirement in service.selector.requirements})
            for service in self._context.cluster.every(Service)
            if service.selector and service.ref.namespace == namespace_of(peer)
        )


def _may_be_typo(name: str, other: str) -> bool:
    """Whether the names differ by one added or dropped letter, or by the order of their letters.

    A replaced letter or an added digit does not count, since that often makes a sibling, such as team-a and team-b.
    """
    shorter, longer = sorted((name, other), key=len)
    dropped = (longer[:at] + longer[at + 1 :] for at, letter in enumerate(longer) if not letter.isdigit())
    return sorted(name) == sorted(other) or shorter in dropped
