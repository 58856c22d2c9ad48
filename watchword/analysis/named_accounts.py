"""Makes an end of each ServiceAccount that a policy names and no known pod has.

Its pods may come from an operator, another repository or a Job that is not running. Without an end for it, a change
that opened it to anyone would show as no change. So it gets one stand-in pod, which has no labels and no named ports.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from policy.objects import Namespace, Ref, Service
from policy.peers import Identity, LocalIdentities, Peer, Pods, ServiceEndpoints
from policy.ports import NamedPort
from policy.rules import Policy
from policy.selectors import EVERYTHING
from watchword.analysis.foreign_identities import shared_networks
from watchword.analysis.placement import manifest_of
from watchword.analysis.snapshot import Snapshot
from watchword.analysis.workloads import account_stand_in
from watchword.sources.files import FileFinding

_ACCOUNT_END = re.compile(r"(?:^|/)(?:sa|serviceaccounts?)/([^/@]+)(?:@.*)?$", re.IGNORECASE)


def accounts_without_pods(*states: Snapshot) -> list[Ref]:
    """The ServiceAccounts that a policy of any state names, and that have a pod in none.

    If a TrustDomain has the local name and networks, there are none: such an identity is a foreign end already.
    """
    if any(shared_networks(state.cluster).size for state in states):
        return []
    named = {
        account
        for state in states
        for policy in state.cluster.every(Policy)
        for peer in selections_of(policy)
        if (account := account_of(peer, state.cluster.trust_domain)) and state.covers(account.namespace)
    }
    pods = (pod for state in states for workload in state.workloads for pod in workload.pods)
    return sorted(named - {Ref("ServiceAccount", pod.ref.namespace, pod.service_account) for pod in pods})


def accounts_among(ends: Iterable[str], accounts: Iterable[Ref]) -> list[Ref]:
    """The accounts that a user may mean by these ends, such as `shop/sa/web` or a SPIFFE ID."""
    names = {match[1] for end in ends if (match := _ACCOUNT_END.search(end))}
    return [account for account in accounts if account.name in names]


def with_accounts(snapshot: Snapshot, accounts: Collection[Ref], earlier: Snapshot | None = None) -> Snapshot:
    """The snapshot with a stand-in for each account. Made-up addresses stay as in `earlier`, or else as they are."""
    if not accounts:
        return snapshot
    stand_ins = (manifest_of(account_stand_in(account)) for account in accounts)
    previous = (earlier or snapshot).manifests
    return snapshot.rebuilt([*snapshot.given, *stand_ins], previous)


def doubts_about(accounts: Collection[Ref], *states: Snapshot) -> Iterator[FileFinding]:
    """Yield a warning for each account whose real pods policy could treat differently from its stand-in."""
    for account in accounts:
        if not all(state.cluster.get(Namespace, "", account.namespace) for state in states):
            unknown = "its Namespace is missing too, so it is taken not to be enrolled"
        elif any(_goes_by_template(state, account.namespace) for state in states):
            unknown = "the rules that go by its pods' labels or named ports are left out"
        else:
            continue
        yield FileFinding(f"ServiceAccount {account}", None, None, f"has no known pod, and {unknown}", warning=True)


def selections_of(policy: Policy) -> Iterator[Peer]:
    """Everything by which a policy picks pods or peers: its subject, its rules' peers and their exceptions."""
    yield from policy.subject.any_of
    for rule in (*policy.ingress, *policy.egress):
        yield from (*rule.peers, *rule.exceptions)


def account_of(peer: Peer, trust_domain: str) -> Ref | None:
    """The one local ServiceAccount that a peer or a subject names, if it does."""
    match peer:
        case LocalIdentities(namespace, str(name)):
            return Ref("ServiceAccount", namespace, name)
        case Identity(identity) if identity.trust_domain == trust_domain and identity.service_account:
            return Ref("ServiceAccount", *identity.service_account)
    return None


def _goes_by_template(state: Snapshot, namespace: str) -> bool:
    """Whether some verdict on a pod of this namespace may depend on its labels, or on the names of its ports."""
    if any(service.access and service.ref.namespace == namespace for service in state.cluster.every(Service)):
        return True
    for policy in state.cluster.every(Policy):
        for peer in selections_of(policy):
            if isinstance(peer, Pods) and peer.pods != EVERYTHING and peer.namespace in (None, namespace):
                return True
            if isinstance(peer, ServiceEndpoints) and peer.service.namespace == namespace:
                return True
        may_be_subject = any(each.namespace in (None, namespace) for each in policy.subject.any_of)
        rules = (*policy.egress, *(policy.ingress if may_be_subject else ()))
        if any(isinstance(port, NamedPort) for rule in rules for port in rule.ports or ()):
            return True
    return False
