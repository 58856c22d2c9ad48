"""Finds rules with DNS names that would open nothing, because the agent would see no answer that it trusts."""

from collections.abc import Iterator
from typing import NamedTuple

from policy.decide import decide
from policy.flow import Direction, Endpoint, Flow
from policy.objects import Ref, Service
from policy.peers import Pods
from policy.ports import Protocol, resolve
from policy.resolvers import DNS_PORT, DnsSettings
from policy.rules import Policy, Rule
from watchword.analysis.domain_names import patterns_in
from watchword.analysis.lint.context import LintContext, LintWarning, rules_of
from watchword.analysis.lint.coverage import is_never_a_pod
from watchword.analysis.lint.dns import has_node_cache, made_up_subjects, may_resolve_elsewhere, with_usual_dns
from watchword.wording import some_of

_USUAL = DnsSettings()


class _Server(NamedTuple):
    end: Endpoint
    port: int
    service: Ref | None = None


def unusable_resolvers(survey: LintContext) -> Iterator[LintWarning]:
    """Warn of each name rule whose pods cannot reach a trusted resolver, and of each such resolver that is enrolled."""
    rules = [placed for placed in survey.rules() if patterns_in([placed.rule])]
    if not rules:
        return
    resolvers = _TrustedResolvers(survey)
    for policy in survey.policies:
        fault = resolvers.fault_of(policy) if policy.has_domain_names else None
        if fault:
            yield from (placed.warning(fault) for placed in rules_of(policy) if patterns_in([placed.rule]))
    for service in dict.fromkeys(server.service for server in resolvers.servers if server.end.enrolled):
        message = (
            f"the trusted resolver {service or 'at an address of --dns-resolver'} is enrolled, so its answers over TCP"
            " to enrolled pods are encrypted, and open nothing for a rule with DNS names; leave it out of the mesh"
        )
        is_given = service in survey.documents
        yield LintWarning(service, ("metadata", "name"), message) if service and is_given else rules[0].warning(message)


class _TrustedResolvers:
    """The servers whose answers count. If the files lack kube-dns, the usual one is assumed."""

    def __init__(self, context: LintContext) -> None:
        self._given, self._settings = context, context.snapshot.installation.dns
        missing = [] if context.whole else [ref for ref in self._settings.services if not any(_behind(context, ref))]
        self._assumed = bool(missing)
        self._unknown = any(ref not in _USUAL.services for ref in missing)
        self._context = with_usual_dns(context) if missing else context
        self.servers = [server for ref in self._settings.services for server in _behind(self._context, ref)]
        # The usual address of a node's cache is trusted by default, but in most clusters nothing answers there.
        may_have_cache = self._assumed or has_node_cache(context) or not self._settings.services
        self.servers += (
            _Server(self._context.cluster.endpoint(address), DNS_PORT)
            for address in self._settings.resolvers
            if may_have_cache or address not in _USUAL.resolvers
        )

    def fault_of(self, policy: Policy) -> str | None:
        """Why the policy's names open nothing for some of its pods. None if they do, or if too little is known."""
        if self._unknown:
            return None
        trusted = some_of([str(each) for each in (*self._settings.services, *self._settings.resolvers)])
        if not self.servers:
            return f"has DNS names, but no trusted resolver runs ({trusted}); set the chart's dns.services"
        clients = self._clients(policy)
        for audit in (False, True):
            cut_off = [name for name, client in clients if not self._resolves(client, audit)]
            if cut_off:
                verb = "would have" if audit else "have"
                return (
                    f"has DNS names, which open nothing for pods that {verb} no way to a trusted resolver ({trusted}):"
                    f" {some_of(list(dict.fromkeys(cut_off)))}; allow them port 53 there, UDP and TCP"
                )
        return None

    def _clients(self, policy: Policy) -> list[tuple[str, Endpoint]]:
        cluster = self._context.cluster
        ends = ((each.name, cluster.endpoint(each.pods[0].addresses[0])) for each in self._given.snapshot.workloads)
        known = [(name, end) for name, end in ends if end.pod and policy.subject.matches(end)]
        if known or self._given.whole:
            return known
        return [("those that it selects", end) for end in made_up_subjects(self._given, policy)]

    def _resolves(self, client: Endpoint, audit: bool) -> bool:
        cluster = self._context.cluster
        for server in self.servers:
            flow = Flow.new(client, server.end, Protocol.UDP, server.port)
            egress = decide(cluster, flow, Direction.EGRESS, audit=audit)
            is_guess = self._assumed and server.service is not None
            if egress.allowed and (is_guess or decide(cluster, flow, Direction.INGRESS, audit=audit).allowed):
                return True
            if is_guess and may_resolve_elsewhere(cluster, client, egress, _may_name_pods):
                return True
        return False


def _may_name_pods(rule: Rule) -> bool:
    return not all(map(is_never_a_pod, rule.peers))


def _behind(context: LintContext, ref: Ref) -> Iterator[_Server]:
    """The endpoints to which a Service's port 53 leads."""
    cluster = context.cluster
    service = cluster.get(Service, ref.namespace, ref.name)
    if service is None:
        return
    ports = [port for port in service.ports if (port.number, port.protocol) == (DNS_PORT, Protocol.UDP)]
    for end in context.pods(Pods(ref.namespace, pods=service.selector)) if service.selector else ():
        targets = resolve([port.target for port in ports], end.pod.ports if end.pod else ())
        yield from (_Server(end, target.first, ref) for target in targets)
    for endpoints in cluster.slices_of(ref):
        for declared in endpoints.ports:
            if any((declared.name, declared.protocol) == (port.name, port.protocol) for port in ports):
                yield from (_Server(cluster.endpoint(at), declared.number, ref) for at in endpoints.addresses)
