"""Finds the changes to policies that `diff` cannot show, because no known pod is on one side of them.

A diff compares the connections between the ends that it knows. If the files lack the pods that a changed policy is
about, as when an operator makes them, it would find no change. So each such policy is named as left out.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from policy.flow import Direction, Endpoint
from policy.objects import Namespace, Ref, Service
from policy.peers import Identity, LocalIdentities, Peer, Pods, ServiceEndpoints
from policy.rules import Policy
from watchword.analysis.lint.coverage import namespace_of
from watchword.analysis.named_accounts import account_of, doubts_about
from watchword.analysis.snapshot import Snapshot
from watchword.sources.files import FileFinding


def unseen_changes(old: Snapshot, new: Snapshot) -> Iterator[FileFinding]:
    """Yield a warning for each such change. The states must already have their stand-ins for ServiceAccounts."""
    before, after = ({policy.ref: policy for policy in state.cluster.every(Policy)} for state in (old, new))
    changed = sorted(ref for ref in before.keys() | after.keys() if before.get(ref) != after.get(ref))
    known = _KnownPods(old, new)
    for ref in _changed_for_unknown_pods(old, new, known):
        yield _warning(ref, "it has no known pod")
    accounts: set[Ref | None] = set()
    for ref in changed:
        versions = [state[ref] for state in (before, after) if ref in state]
        subjects = [selection for policy in versions for selection in policy.subject.any_of]
        peers = _changed_peers(before.get(ref), after.get(ref))
        accounts.update(account_of(peer, new.cluster.trust_domain) for peer in (*subjects, *peers))
        for what, selections in (("its subject", subjects), ("one of its changed peers", peers)):
            if not all(map(known.has, selections)):
                yield _warning(ref, f"{what} matches no known pod")
                break
    yield from doubts_about([workload.ref for workload in new.workloads if workload.ref in accounts], old, new)


def _warning(ref: Ref, why: str) -> FileFinding:
    message = f"changes, but {why}, so those pods' connections are left out"
    return FileFinding(f"{ref.kind} {ref}", None, None, message, warning=True)


def _changed_for_unknown_pods(old: Snapshot, new: Snapshot, known: "_KnownPods") -> Iterator[Ref]:
    """The Namespaces whose labels or annotations change, and the Services that open or close, with no known pod."""
    for namespace in new.cluster.every(Namespace):
        name = namespace.ref.name
        if old.cluster.get(Namespace, "", name) not in (None, namespace) and not known.has(Pods(name)):
            yield namespace.ref
    before, after = ({each.ref: each.access for each in state.cluster.every(Service)} for state in (old, new))
    for ref in sorted(before.keys() | after.keys()):
        if before.get(ref) != after.get(ref) and not known.has(ServiceEndpoints(ref)):
            yield ref


def _changed_peers(old: Policy | None, new: Policy | None) -> list[Peer]:
    """The peers and exceptions that one version has and the other lacks, or has with another action or other ports."""

    def entries(policy: Policy | None) -> set[tuple[Peer, object]]:
        return {
            (peer, (direction, peer in rule.exceptions, rule.action, rule.ports, rule.demands_certificate))
            for direction in Direction
            for rule in (policy.rules(direction) if policy else ())
            for peer in (*rule.peers, *rule.exceptions)
            if isinstance(peer, Pods | LocalIdentities | ServiceEndpoints | Identity)
        }

    return [peer for peer, _ in entries(old) ^ entries(new)]


class _KnownPods:
    """The pods of both states, without the stand-ins for ServiceAccounts."""

    def __init__(self, *states: Snapshot) -> None:
        self._states = states

    @cached_property
    def _by_namespace(self) -> dict[str, list[Endpoint]]:
        found = defaultdict[str, list[Endpoint]](list)
        for state in self._states:
            for workload in state.workloads:
                if workload.ref.kind != "ServiceAccount":
                    found[workload.ref.namespace] += (state.cluster.endpoint(pod.addresses[0]) for pod in workload.pods)
        return found

    def has(self, peer: Peer) -> bool:
        """Whether the diff has an end for a peer. It always has one for a ServiceAccount, or for an address."""
        if isinstance(peer, ServiceEndpoints):
            return not self._is_covered(peer.service.namespace) or any(
                self._has_backend(state, peer.service) for state in self._states
            )
        if not (isinstance(peer, Pods) or (isinstance(peer, LocalIdentities) and peer.service_account is None)):
            return True
        namespace = namespace_of(peer)
        if not self._is_covered(namespace or ""):
            return True
        groups = self._by_namespace.values() if namespace is None else [self._by_namespace.get(namespace, [])]
        return any(peer.matches(end) for ends in groups for end in ends)

    def _is_covered(self, namespace: str) -> bool:
        """A tenant's diff has ends of its own for the namespaces that cannot be read."""
        return all(state.covers(namespace) for state in self._states)

    def _has_backend(self, state: Snapshot, ref: Ref) -> bool:
        service = state.cluster.get(Service, ref.namespace, ref.name)
        if service and service.selector:
            return self.has(Pods(ref.namespace, pods=service.selector))
        return bool(state.cluster.slices_of(ref))
