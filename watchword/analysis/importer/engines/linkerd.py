"""Reads Linkerd's Servers, their authorizations, and its default inbound policies.

A port that a Server selects admits whoever an authorization of that Server does, or its `accessPolicy`. Any other port
follows the default policy, which is the pod's annotation, or else its Namespace's, or else the installation's. All of
this concerns only TCP into a pod.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from policy.objects import Ref
from policy.ports import MAX_PORT, NamedPort, PortRange, Protocol
from policy.readers.field import Field, FieldPath, one_of, quote
from policy.readers.values import read_labels, read_port_name, read_selector
from policy.selectors import Labels
from policy.spans import Spans
from watchword.analysis.importer.engines.fields import (
    by_age,
    egress_limit,
    number_in,
    of_kind,
    place_of,
    read_number,
    split_ports,
    unless_contested,
)
from watchword.analysis.importer.engines.linkerd_clients import (
    ACCESS_CHOICES,
    ACCESS_POLICIES,
    ClientReader,
    Clients,
    read_settings,
)
from watchword.analysis.importer.engines.membership import Locate, mesh_members, opted_out
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.model import (
    Candidate,
    ForeignRule,
    Place,
    PodTest,
    Reading,
    RuleChain,
    RuleEffect,
    Truth,
    is_plaintext,
)
from watchword.analysis.importer.regions import TCP, slots_of
from watchword.sources.files import BadFilesError, FileFinding
from watchword.sources.foreign import ForeignObject
from watchword.sources.foreign_kinds import servers_of_route

_DEFAULT_POLICY = "config.linkerd.io/default-inbound-policy"
_IDENTITY_PORTS = "config.linkerd.io/proxy-require-identity-inbound-ports"
_OPEN = ("all-unauthenticated", "audit")  # the default policies that deny nothing


def read_linkerd(
    objects: Sequence[ForeignObject], inventory: Inventory, locate: Locate, default_policy: str | None
) -> Reading:
    """`default_policy` overrides the installation's."""
    settings = read_settings(objects, inventory.trust_domain)
    clients = ClientReader(objects, inventory, settings)
    servers = _Servers(objects, inventory, clients)
    namespaces = {found.ref.namespace for found in of_kind(objects, "Server")}
    in_mesh, outside = mesh_members(inventory, "Linkerd", _is_marked, namespaces)
    default_policy = default_policy or settings.default_policy
    rules = [*servers.rules(), *_Defaults(inventory, clients, locate).rules(default_policy, in_mesh)]
    remarks = [
        f"Linkerd's default inbound policy is {default_policy}, its namespace {settings.namespace}, and its trust"
        f" domain {settings.trust_domain}.",
        *(() if default_policy in _OPEN else outside),
    ]
    policies = ((found, found.spec["trafficPolicy"]) for found in of_kind(objects, "EgressNetwork"))
    left_out = servers.left_out + [egress_limit(found, policy) for found, policy in policies if policy.value != "Allow"]
    left_out += opted_out(inventory, rules, locate, _has_no_proxy, "config.linkerd.io/skip-inbound-ports")
    return Reading([RuleChain([rules])], left_out, remarks if rules else [])


def _is_marked(labels: Labels, annotations: Labels) -> bool:
    return annotations.get("linkerd.io/inject") in ("enabled", "ingress") or "linkerd.io/control-plane-ns" in labels


def _has_no_proxy(labels: Labels, annotations: Labels) -> bool:
    return annotations.get("linkerd.io/inject") == "disabled" and not _is_marked(labels, annotations)


class _Servers:
    """Joins each Server with its authorizations."""

    def __init__(self, objects: Sequence[ForeignObject], inventory: Inventory, clients: ClientReader) -> None:
        self.left_out: list[FileFinding] = []
        self._inventory, self._clients = inventory, clients
        self._servers = by_age(of_kind(objects, "Server"))
        self._admitted: dict[Ref, list[tuple[ForeignObject, Clients]]] = {found.ref: [] for found in self._servers}
        for found in of_kind(objects, "ServerAuthorization"):
            self._read_server_authorization(found)
        for found in of_kind(objects, "AuthorizationPolicy"):
            self._read_authorization_policy(found)
        # Once a Server has a route, Linkerd refuses the requests that match none of its routes.
        self._routed = {
            Ref("Server", parent["namespace"].text() or route.ref.namespace, parent["name"].text())
            for route in of_kind(objects, "HTTPRoute", "GRPCRoute")
            for parent in servers_of_route(route.root)
        }

    def rules(self) -> Iterator[ForeignRule]:
        """Of two Servers that select one port of a pod, the older counts."""
        isolations = [(found, rule) for found in self._servers if (rule := self._isolation(found))]
        for index, (found, isolation) in enumerate(isolations):
            later = [] if found.created else [rule for _, rule in isolations[index + 1 :]]
            rivals = [_on_same_port(isolation, rule) for rule in later if rule.namespace == isolation.namespace]
            doubt = "is for a Server with routes, which admits only some HTTP requests" * (found.ref in self._routed)
            allow = replace(isolation, effect=RuleEffect.ALLOW, subject=unless_contested(isolation.subject, rivals))
            for authorization, clients in self._admitted[found.ref]:
                place = place_of(authorization, authorization.spec)
                yield replace(allow, place=place, peers=clients.test, doubt=clients.doubt or doubt)
            access = found.spec["accessPolicy"]
            policy = access.choice(ACCESS_CHOICES, "deny")
            if policy != "deny":
                peers = self._clients.of_access_policy(policy)
                yield replace(allow, place=place_of(found, access), peers=peers, doubt=doubt)
            yield isolation

    def _isolation(self, found: ForeignObject) -> ForeignRule | None:
        spec = found.spec.mapping("podSelector", "externalWorkloadSelector", "port", "proxyProtocol", "accessPolicy")
        if spec["externalWorkloadSelector"].present:
            self._leave_out(found, spec["externalWorkloadSelector"], "selects no pods, so the Server is left out")
            return None
        selector = read_selector(spec["podSelector"].required("a selector of pods"))
        port = spec["port"].required("a port's number or name")
        if isinstance(port.value, str):
            slots, named = split_ports([NamedPort(read_port_name(port), Protocol.TCP)])
        else:
            number = read_number(port) if port.present else 1
            slots, named = split_ports([PortRange(Protocol.TCP, number, number)])
        subject = self._inventory.selected_by(selector, found.ref.namespace)
        bare = ForeignRule(place_of(found, spec), RuleEffect.ISOLATE, found.ref.namespace, subject)
        return replace(bare, slots=slots, named_ports=named)

    def _read_server_authorization(self, found: ForeignObject) -> None:
        server = found.spec.mapping("server", "client")["server"].required("a Server's name or a selector")
        by_name = server.only_key("name", "selector") == "name"
        selector, name = read_selector(server["selector"]), server["name"].text()

        def selects(other: ForeignObject) -> bool:
            return other.ref.name == name if by_name else selector.matches(read_labels(other.metadata["labels"]))

        self._attach(found, server, selects, self._clients.of_server_authorization(found))

    def _read_authorization_policy(self, found: ForeignObject) -> None:
        target = found.spec.mapping("targetRef", "requiredAuthenticationRefs")["targetRef"].required("a Server")
        kind, name = target.mapping("group", "kind", "name")["kind"].required("its kind").text(), target["name"].text()
        clients = self._clients.of_authorization_policy(found)
        if kind in ("Server", "Namespace"):
            self._attach(found, target, lambda server: kind == "Namespace" or server.ref.name == name, clients)
        else:
            self._leave_out(found, target, f"is {quote(kind)}, which has HTTP conditions, so the Allow is left out")

    def _attach(
        self, found: ForeignObject, field: Field, selects: Callable[[ForeignObject], bool], clients: Clients
    ) -> None:
        servers = [
            server for server in self._servers if server.ref.namespace == found.ref.namespace and selects(server)
        ]
        for server in servers:
            self._admitted[server.ref].append((found, clients))
        if not servers:
            self._leave_out(found, field, "matches no Server in the input, so the Allow is left out")

    def _leave_out(self, found: ForeignObject, field: Field, message: str) -> None:
        self.left_out.append(found.finding(field.path, message))


def _on_same_port(one: ForeignRule, other: ForeignRule) -> PodTest:
    """The pods that the other Server selects, on the first one's port."""

    def slots(rule: ForeignRule, pod: Candidate) -> Spans:
        names = {named.name for named in rule.named_ports}
        declared = (port for port in pod.ports or () if port.name in names)
        return rule.slots or slots_of(PortRange(port.protocol, port.number, port.number) for port in declared)

    return lambda pod: other.subject(pod) if slots(one, pod) == slots(other, pod) else Truth.NO


class _Defaults:
    """The rules for the ports that no Server selects."""

    def __init__(self, inventory: Inventory, clients: ClientReader, locate: Locate) -> None:
        self._inventory, self._clients, self._locate = inventory, clients, locate

    def rules(self, installed: str, in_mesh: PodTest) -> Iterator[ForeignRule]:
        for place, namespace, subject, value in self._annotated(_IDENTITY_PORTS):
            yield ForeignRule(place, RuleEffect.ISOLATE, namespace, subject, is_plaintext, _ports(place, value))
        annotated = list(self._annotated(_DEFAULT_POLICY))
        for place, namespace, subject, value in annotated:
            if value not in ACCESS_POLICIES:
                raise _bad_annotation(place, f"is {quote(value)}; write {one_of(ACCESS_POLICIES)}")
            yield from self._of_policy(ForeignRule(place, RuleEffect.EXEMPT, namespace, subject, slots=TCP), value)
        if installed not in _OPEN:
            name = "Linkerd's default inbound policy"
            place = Place(
                Ref("the setting", "", installed), (), lambda _, text: FileFinding(name, None, None, text, True)
            )
            yield from self._of_policy(ForeignRule(place, RuleEffect.EXEMPT, None, in_mesh, slots=TCP), installed)

    def _of_policy(self, exempt: ForeignRule, policy: str) -> Iterator[ForeignRule]:
        if policy in _OPEN:
            yield exempt
            return
        if policy != "deny":
            yield replace(exempt, effect=RuleEffect.ALLOW, peers=self._clients.of_access_policy(policy))
        yield replace(exempt, effect=RuleEffect.ISOLATE)

    def _annotated(self, key: str) -> Iterator[tuple[Place, str, PodTest, str]]:
        """Each workload or Namespace that has an annotation, with the pods that take its value from there."""

        def place(ref: Ref, metadata: FieldPath) -> Place:
            return Place(ref, (*metadata, "annotations", key), functools.partial(self._locate, ref))

        for pod in self._inventory.pods:
            if key in pod.annotations and pod.source and pod.namespace:
                own = functools.partial(_has_annotation, key, pod.annotations[key])
                yield place(*pod.source), pod.namespace, own, pod.annotations[key]
        for namespace in sorted(self._inventory.existing):
            ref = Ref("Namespace", "", namespace)
            value = self._inventory.metadata(ref, "annotations").get(key)
            if value is not None:
                yield place(ref, ("metadata",)), namespace, functools.partial(_has_annotation, key, None), value


def _has_annotation(key: str, value: str | None, pod: Candidate) -> Truth:
    return Truth.of(pod.annotations.get(key) == value)


def _ports(place: Place, value: str) -> Spans:
    """A list of ports and ranges, such as 80,8000-8080."""
    ranges = []
    for entry in filter(None, map(str.strip, value.split(","))):
        first, _, last = entry.partition("-")
        ends = number_in(first.strip()) or 0, number_in((last or first).strip()) or 0
        if not 0 < ends[0] <= ends[1] <= MAX_PORT:
            raise _bad_annotation(place, f"is {quote(value)}; write ports and ranges, such as 80,8000-8080")
        ranges.append(PortRange(Protocol.TCP, *ends))
    return slots_of(ranges)


def _bad_annotation(place: Place, message: str) -> BadFilesError:
    return BadFilesError([replace(place.finding(message), warning=False)])
