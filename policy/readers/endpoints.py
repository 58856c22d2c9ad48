"""Reads the older kind Endpoints, which manifests still use to give a Service with no selector its backends.

A cluster mirrors each such object into EndpointSlices, and those are what the agents watch. `mirror` does the same for
manifests, so nothing else has to know the kind.
"""

from typing import Any

from policy.objects import Ref
from policy.readers.core import read_declared_port
from policy.readers.field import Field, Problem
from policy.readers.services import SERVICE_NAME_LABEL
from policy.readers.values import read_addresses, read_name

_MANAGER_LABEL, _MIRRORING_CONTROLLER = (
    "endpointslice.kubernetes.io/managed-by",
    "endpointslicemirroring-controller.k8s.io",
)
_SKIP_LABEL = "endpointslice.kubernetes.io/skip-mirror"


def is_endpoints(value: object) -> bool:
    return isinstance(value, dict) and (value.get("apiVersion"), value.get("kind")) == ("v1", "Endpoints")


def is_mirrored(endpoint_slice: dict[str, Any]) -> bool:
    """Whether an EndpointSlice's manifest was made from Endpoints, by a cluster or by `mirror`."""
    return Field(endpoint_slice)["metadata"]["labels"][_MANAGER_LABEL].value == _MIRRORING_CONTROLLER


def mirror(value: object, default_namespace: str) -> tuple[list[dict[str, Any]], list[Problem]]:
    """The manifests of the EndpointSlices for an Endpoints document. There are none after an error.

    Endpoints with no address give one empty slice, which can replace a cluster's slices for the Service.
    """
    document = Field(value)
    metadata = document["metadata"].required("metadata with a name").mapping()
    namespace = read_name(metadata["namespace"]) if metadata["namespace"].value else default_namespace
    service = Ref("Service", namespace, read_name(metadata["name"].required("the Service's name")))
    contents = [content for subset in document["subsets"].items() for content in _read_subset(subset.mapping())]
    if document.failed or metadata["labels"][_SKIP_LABEL].value == "true":
        return [], document.problems
    return [
        _slice(service, *numbered) for numbered in enumerate(contents or [{"addressType": "IPv4"}])
    ], document.problems


def _read_subset(subset: Field) -> list[dict[str, Any]]:
    """The fields of a slice for each IP version that the subset has."""
    declared = (read_declared_port(port.mapping(), "port") for port in subset["ports"].items())
    ports = [{"name": port.name, "protocol": port.protocol.value, "port": port.number} for port in declared]
    by_version: dict[int, list[dict[str, Any]]] = {}
    for key, is_ready in (("addresses", True), ("notReadyAddresses", False)):
        for address in read_addresses([entry.mapping()["ip"].required("an address") for entry in subset[key].items()]):
            endpoint = {"addresses": [str(address)], "conditions": {"ready": is_ready, "serving": is_ready}}
            by_version.setdefault(address.version, []).append(endpoint)
    return [{"addressType": f"IPv{version}", "endpoints": each, "ports": ports} for version, each in by_version.items()]


def _slice(service: Ref, number: int, content: dict[str, Any]) -> dict[str, Any]:
    labels = {SERVICE_NAME_LABEL: service.name, _MANAGER_LABEL: _MIRRORING_CONTROLLER}
    metadata = {"name": f"{service.name[:200]}-mirrored-{number}", "namespace": service.namespace, "labels": labels}
    return {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, **content}
