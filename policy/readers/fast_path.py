"""Fast readers for the kinds that a cluster has by the ten thousand. They are only for objects from the API server.

The general readers check each field's type and keep its path for a message, which takes ten times as long as reading
it. The server has checked the types. So these read the usual object directly, and leave any that is odd or wrong to the
general readers, against which they are tested. They give no warnings.

What replicas have in common, such as labels, is shared between them, and must never be changed.
"""

import functools
from collections.abc import Callable
from sys import intern
from typing import Any

from policy.addresses import Address, parse_address
from policy.events import Object
from policy.objects import MESH_LABEL, Backend, EndpointSlice, Mesh, Pod, Ref, ServiceAccount
from policy.ports import MAX_PORT, DeclaredPort
from policy.readers.core import (
    AMBIENT_ANNOTATION,
    FINISHED_PHASES,
    MIRROR_ANNOTATION,
    NETWORKS_ANNOTATION,
    controller_of,
    network_capabilities,
)
from policy.readers.services import SERVICE_NAME_LABEL
from policy.readers.values import PROTOCOLS, is_usable_name
from policy.selectors import Labels
from policy.workload_names import workload_name

_Json = dict[str, Any]

# Makes equal values share one object. A small cache is enough: the API server lists by name, so replicas come together.
_shared = functools.lru_cache(maxsize=1024)


def read_common_case(document: _Json) -> Object | None:
    """Read an ordinary Pod, EndpointSlice or ServiceAccount. Returns None for anything that needs `read_document`."""
    try:
        kind, metadata = document["kind"], document["metadata"]
        ref = Ref(kind, _shared_name(metadata["namespace"]), _name(metadata["name"]))
        return _READERS[kind](ref, metadata, document)
    except (AttributeError, LookupError, TypeError, ValueError):  # something is missing, null or out of range
        return None


def _read_pod(ref: Ref, metadata: _Json, document: _Json) -> Pod | None:
    spec, status = document["spec"], document["status"]
    sidecars = [init for init in spec.get("initContainers") or () if init.get("restartPolicy") == "Always"]
    containers, annotations = spec["containers"] + sidecars, metadata.get("annotations", {})
    ports = [port for container in containers for port in container.get("ports") or ()]
    if MIRROR_ANNOTATION in annotations or [port for port in ports if "hostPort" in port]:
        return None
    labels, owner = _labels(*metadata.get("labels", {}).items()), controller_of(metadata.get("ownerReferences"))
    return Pod(
        ref=ref,
        uid=metadata["uid"],
        labels=labels,
        service_account=_shared_name(spec["serviceAccountName"]),
        node=_shared_name(spec["nodeName"]) if "nodeName" in spec else "",
        addresses=_addresses([entry["ip"] for entry in status.get("podIPs") or ()]),
        ports=_ports(*[(port["name"], port["protocol"], port["containerPort"]) for port in ports if port.get("name")]),
        host_network=spec.get("hostNetwork", False),
        finished=status["phase"] in FINISHED_PHASES,
        terminating="deletionTimestamp" in metadata,
        created=metadata["creationTimestamp"] or "",
        runtime_class=intern(spec.get("runtimeClassName", "")),
        capabilities=network_capabilities([container.get("securityContext") for container in containers]),
        multi_homed=NETWORKS_ANNOTATION in annotations,
        istio_redirected=annotations.get(AMBIENT_ANNOTATION) == "enabled",
        workload=workload_name(ref.name, metadata.get("generateName", ""), labels, *owner),
    )


def _read_endpoint_slice(ref: Ref, metadata: _Json, document: _Json) -> EndpointSlice | None:
    if document["addressType"] == "FQDN":
        return None
    return EndpointSlice(
        ref,
        Ref("Service", ref.namespace, metadata["labels"][SERVICE_NAME_LABEL]),
        tuple(map(_read_backend, document["endpoints"] or ())),
        _ports(*[(port["name"] or "", port["protocol"], port["port"]) for port in document["ports"] or ()]),
    )


def _read_backend(endpoint: _Json) -> Backend:
    [address], conditions, hints = endpoint["addresses"], endpoint["conditions"], endpoint.get("hints")
    return Backend(
        parse_address(address),
        ready=conditions.get("ready") is not False,
        serving=conditions.get("serving") is not False,
        terminating=conditions.get("terminating") is True,
        node=intern(endpoint.get("nodeName", "")),
        for_nodes=tuple(intern(hint["name"]) for hint in hints.get("forNodes", ())) if hints else (),
        for_zones=tuple(intern(hint["name"]) for hint in hints.get("forZones", ())) if hints else (),
    )


def _read_service_account(ref: Ref, metadata: _Json, _: _Json) -> ServiceAccount | None:
    return None if MESH_LABEL in metadata.get("labels", ()) else ServiceAccount(ref, Mesh.DISABLED)


_READERS: dict[str, Callable[[Ref, _Json, _Json], Object | None]] = {
    "Pod": _read_pod,
    "EndpointSlice": _read_endpoint_slice,
    "ServiceAccount": _read_service_account,
}


def _name(text: str) -> str:
    if not is_usable_name(text):
        raise ValueError(text)
    return text


@_shared
def _shared_name(text: str) -> str:
    return intern(_name(text))


def _addresses(texts: list[str]) -> tuple[Address, ...]:
    addresses = tuple(map(parse_address, texts))
    return tuple(dict.fromkeys(addresses)) if len(addresses) > 1 else addresses


@_shared
def _labels(*pairs: tuple[str, str]) -> Labels:
    return {intern(key): intern(value) for key, value in pairs}


@_shared
def _ports(*ports: tuple[str, str, int]) -> tuple[DeclaredPort, ...]:
    if not all(1 <= number <= MAX_PORT for _, _, number in ports):
        raise ValueError(ports)
    return tuple(DeclaredPort(name, PROTOCOLS[protocol], number) for name, protocol, number in ports)
