"""Which of `check`'s warnings hold for a tenant, who sees only part of the cluster."""

from collections.abc import Callable, Iterable, Iterator

from policy.objects import Ref
from policy.rules import Action, Policy
from watchword.analysis.lint.context import LintContext, LintWarning
from watchword.analysis.lint.dns import cut_off_dns
from watchword.analysis.lint.resolvers import unusable_resolvers
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.sources.excerpts import WITHHELD_PODS, WITHHELD_SERVICE, ExcerptRef
from watchword.sources.files import FileFinding

Check = Callable[[LintContext], Iterator[LintWarning]]
_DNS_CHECKS = (cut_off_dns, unusable_resolvers)


def own_warnings(snapshot: TenantSnapshot, checks: Iterable[Check]) -> Iterator[LintWarning]:
    """The warnings about the namespaces' own objects, and of any cluster-wide policy that cuts their pods off DNS."""
    context = LintContext(snapshot, listed=snapshot.namespaces)
    for find in checks:
        if not (find in _DNS_CHECKS and skipped_checks(snapshot)):
            yield from (each for each in find(context) if find is cut_off_dns or _is_own(snapshot, each.ref))


def skipped_checks(snapshot: TenantSnapshot) -> list[FileFinding]:
    """A warning if the checks of DNS cannot be made, since a rule that the tenant cannot see into may allow it."""
    rules = (rule for policy in snapshot.cluster.every(Policy) for rule in policy.egress)
    wide = (rule for rule in rules if rule.action is not Action.DENY and rule.ports is None)
    if snapshot.doubts or any({WITHHELD_PODS, WITHHELD_SERVICE}.intersection(rule.peers) for rule in wide):
        message = "whether pods can reach DNS is not checked, since that depends on cluster-wide policies"
        return [FileFinding("the cluster", None, None, message, warning=True)]
    return []


def _is_own(snapshot: TenantSnapshot, ref: Ref) -> bool:
    namespace = ref.name if ref.kind == "Namespace" else ref.namespace
    return namespace in snapshot.namespaces and not isinstance(ref, ExcerptRef)
