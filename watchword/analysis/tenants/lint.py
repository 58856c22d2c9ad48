"""Which of `check`'s warnings hold for a tenant, who sees only part of the cluster."""

from collections.abc import Callable, Iterable, Iterator

from policy.objects import Ref
from policy.peers import LocalIdentities, Peer, Pods, ServiceEndpoints
from policy.readers.field import spell
from policy.rules import Action, Policy
from watchword.analysis.lint.context import LintContext, LintWarning
from watchword.analysis.lint.coverage import namespace_of
from watchword.analysis.lint.dns import cut_off_dns
from watchword.analysis.lint.resolvers import unusable_resolvers
from watchword.analysis.named_accounts import account_of, selections_of
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.sources.excerpts import WITHHELD_PODS, WITHHELD_SERVICE, ExcerptRef
from watchword.sources.files import FileFinding

Check = Callable[[LintContext], Iterator[LintWarning]]
_DNS_CHECKS = (cut_off_dns, unusable_resolvers)


def own_warnings(snapshot: TenantSnapshot, checks: Iterable[Check]) -> Iterator[FileFinding]:
    """The warnings about the namespaces' own objects, and of any cluster-wide policy that cuts their pods off DNS."""
    context = LintContext(snapshot, listed=snapshot.namespaces)
    for find in checks:
        if find not in _DNS_CHECKS or _can_check_dns(snapshot):
            for ref, path, message in find(context):
                if find is cut_off_dns or _is_own(snapshot, ref):
                    yield FileFinding(f"{ref.kind} {ref}", None, spell(path) or None, message, warning=True)


def skipped_checks(snapshot: TenantSnapshot) -> Iterator[FileFinding]:
    """A warning for each thing that an administrator's run would check, and this one cannot."""
    if not _can_check_dns(snapshot):
        message = "whether pods can reach DNS is not checked, since that depends on what you may not read"
        yield FileFinding("the cluster", None, None, message, warning=True)
    for policy in snapshot.cluster.every(Policy):
        for message in _unchecked_in(snapshot, policy) if _is_own(snapshot, policy.ref) else ():
            yield FileFinding(f"{policy.ref.kind} {policy.ref}", None, None, message, warning=True)


def _unchecked_in(snapshot: TenantSnapshot, policy: Policy) -> Iterator[str]:
    if any(_is_elsewhere(snapshot, peer) for peer in selections_of(policy)):
        yield "names or selects something in another namespace, and whether that exists is not checked"
    if policy.has_domain_names:
        yield "has DNS names, and whether a trusted resolver runs is not checked"


def _can_check_dns(snapshot: TenantSnapshot) -> bool:
    """The checks allow for a rule that names the DNS port, but not for a withheld one that may open every port."""
    rules = (rule for policy in snapshot.cluster.every(Policy) for rule in policy.egress)
    wide = (rule for rule in rules if rule.action is not Action.DENY and rule.ports is None)
    return not (snapshot.doubts or any({WITHHELD_PODS, WITHHELD_SERVICE}.intersection(rule.peers) for rule in wide))


def _is_elsewhere(snapshot: TenantSnapshot, peer: Peer) -> bool:
    if isinstance(peer, ServiceEndpoints):
        return not (snapshot.covers(peer.service.namespace) or peer.service in snapshot.installation.dns.services)
    if isinstance(peer, Pods | LocalIdentities):
        return peer != Pods() and not snapshot.covers(namespace_of(peer) or "")
    account = account_of(peer, snapshot.cluster.trust_domain)
    return account is not None and not snapshot.covers(account.namespace)


def _is_own(snapshot: TenantSnapshot, ref: Ref) -> bool:
    namespace = ref.name if ref.kind == "Namespace" else ref.namespace
    return namespace in snapshot.namespaces and not isinstance(ref, ExcerptRef)
