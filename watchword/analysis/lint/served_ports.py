"""The TCP ports that a pod is known to serve on. They are read from its manifest, since a Pod keeps only named ones."""

from collections import defaultdict

from policy.flow import Endpoint
from policy.objects import Pod, Ref, Service
from policy.ports import MAX_PORT, Protocol, resolve
from policy.readers.field import Field
from watchword.analysis.lint.context import LintContext


def container_ports(spec: Field) -> list[Field]:
    """The field `containerPort` of each TCP port in a pod's spec."""
    sidecars = [init for init in spec["initContainers"].items() if init["restartPolicy"].value == "Always"]
    ports = (port for container in (*spec["containers"].items(), *sidecars) for port in container["ports"].items())
    return [port["containerPort"] for port in ports if port["protocol"].value in (None, "", "TCP")]


class ServedPorts:
    """Looks up the ports that pods declare, and those to which Services lead."""

    def __init__(self, context: LintContext) -> None:
        self._documents = {pod.ref: document for pod, document in context.snapshot.manifests if isinstance(pod, Pod)}
        # Each Service is filed under one label that it selects, so that a pod need not be tried against them all.
        self._services = defaultdict[tuple[str, str, str], list[Service]](list)
        for service in context.cluster.every(Service):
            if service.selector and service.selector.requirements:
                last = service.selector.requirements[-1]
                self._services[service.ref.namespace, last.key, last.values[0]].append(service)

    def declared(self, end: Endpoint) -> set[int]:
        assert end.pod is not None
        fields = container_ports(Field(self._documents[end.pod.ref])["spec"])
        return {field.integer(1, MAX_PORT) for field in fields}

    def by_service(self, end: Endpoint) -> dict[int, Ref]:
        """The pod's target ports, each with a Service that leads to it."""
        pod = end.pod
        assert pod is not None
        candidates = (found for label in pod.labels.items() for found in self._services[pod.ref.namespace, *label])
        selecting = (service for service in candidates if service.selector and service.selector.matches(pod.labels))
        return {
            port.first: service.ref
            for service in selecting
            for port in resolve(service.targets, pod.ports)
            if port.protocol is Protocol.TCP
        }
