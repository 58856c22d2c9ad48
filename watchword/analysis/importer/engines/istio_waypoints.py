"""Finds the pods that a policy with `targetRefs` protects.

Such a policy is mostly enforced by a waypoint, which is a proxy in front of the pods. Watchword has none, so the policy
is moved to the pods behind it. There it must be passed as well as the pods' own policies.
"""

from typing import NamedTuple

from policy.ports import NamedPort, Protocol
from policy.readers.field import Field
from policy.selectors import EVERYTHING, Selector
from policy.spans import Spans
from watchword.analysis.importer.engines.fields import split_ports
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.model import Candidate, PodTest, Truth, all_of, negation
from watchword.analysis.importer.regions import TCP

_GATEWAY_NAME = "gateway.networking.k8s.io/gateway-name"
_USE_WAYPOINT = "istio.io/use-waypoint"


class PolicyTarget(NamedTuple):
    """The pods and ports that a policy applies to."""

    namespace: str | None
    subject: PodTest
    waypoint: tuple[str, ...] = ()  # names what a waypoint enforces it for. Empty if the pods' own proxies do
    slots: Spans = TCP
    named_ports: tuple[NamedPort, ...] = ()
    maps_ports: bool = False  # the ports in its rules may not be those of the pods


class Waypoints:
    """The waypoints that the input shows."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        # Each waypoint's namespace and name, with a namespace in which something uses it.
        self._uses: set[tuple[str, str, str]] = set()
        labelled = [(ref.namespace or ref.name, inventory.metadata(ref, "labels")) for ref in inventory.objects]
        for namespace, labels in (*labelled, *((pod.namespace or "", pod.labels or {}) for pod in inventory.pods)):
            if labels.get(_USE_WAYPOINT, "none") != "none":
                self._uses.add((labels.get(f"{_USE_WAYPOINT}-namespace", namespace), labels[_USE_WAYPOINT], namespace))
        self._names = {(namespace, name) for namespace, name, _ in self._uses}

    def is_waypoint(self, pod: Candidate) -> Truth:
        """A waypoint's ServiceAccount has the waypoint's name."""
        managed = (pod.labels or {}).get("gateway.istio.io/managed") == "istio.io-mesh-controller"
        return Truth.of(managed or (pod.namespace, pod.account) in self._names)

    def known(self) -> list[Candidate]:
        named = (self._inventory.placeholder(*name) for name in sorted(self._names))
        return [*named, *filter(self.is_waypoint, self._inventory.pods)]

    def target(self, reference: Field, namespace: str) -> PolicyTarget | None:
        """None if the target has no pods, as with a ServiceEntry."""
        reference.mapping("group", "kind", "name", "namespace")
        kind = reference["kind"].required("Service, Gateway or GatewayClass").text()
        name = reference["name"].required("the target's name").text()
        key, behind = (kind, namespace, name), negation(self.is_waypoint)
        if kind == "Service":
            service = self._inventory.service(namespace, name)
            if service is None:
                return PolicyTarget(namespace, lambda pod: min(Truth.MAYBE, behind(pod)), key)
            tcp = [port for port in service.ports if port.protocol is Protocol.TCP]
            slots, named = split_ports(port.target for port in tcp)
            maps_ports = any(getattr(port.target, "first", None) != port.number for port in tcp)
            pods = self._inventory.selected_by(service.selector or EVERYTHING, namespace)
            return PolicyTarget(namespace, pods, key, slots, named, maps_ports)
        if kind == "Gateway":
            own = self._inventory.selected_by(Selector.of_labels({_GATEWAY_NAME: name}), namespace)
            pods_of_it = [pod for pod in self._inventory.pods if own(pod)]
            if pods_of_it and not any(map(self.is_waypoint, pods_of_it)):  # an ingress gateway
                return PolicyTarget(namespace, own)
            users = {user for *waypoint, user in self._uses if waypoint == [namespace, name]} or {namespace}
        elif kind == "GatewayClass":
            users = {user for *_, user in self._uses}
        else:
            return None
        inside: PodTest = lambda pod: Truth.of(not users or pod.namespace in users)  # noqa: E731
        return PolicyTarget(None, all_of([inside, behind]), key, maps_ports=True)
