"""Reads Namespaces, ServiceAccounts, Nodes, AddressClaims and Pods. Fields that policy ignores go unchecked."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from policy.addresses import Address
from policy.claims import MAX_CLAIMED
from policy.objects import (
    ACCESS_ANNOTATION,
    MESH_LABEL,
    NAMESPACE_NAME_LABEL,
    STATIC_ACCOUNT,
    Access,
    AddressClaim,
    HostPort,
    Mesh,
    Namespace,
    Node,
    OtherMesh,
    Pod,
    Ref,
    ServiceAccount,
)
from policy.ports import DeclaredPort
from policy.readers.field import Field, closest, quote
from policy.readers.values import (
    read_addresses,
    read_labels,
    read_name,
    read_networks,
    read_port_number,
    read_protocol,
)
from policy.selectors import Labels
from policy.workload_names import workload_name

_MESH = {mesh.name.lower(): mesh for mesh in Mesh}
# A static pod's object is only a mirror. The runtime knows the pod by the UID in this annotation.
MIRROR_ANNOTATION = "kubernetes.io/config.mirror"
NETWORKS_ANNOTATION = "k8s.v1.cni.cncf.io/networks"
AMBIENT_ANNOTATION = "ambient.istio.io/redirection"
FINISHED_PHASES = ("Succeeded", "Failed")
# By whether a pod has NET_ADMIN, and NET_RAW. All pods share these tuples.
_CAPABILITIES = {
    (False, False): (),
    (False, True): ("NET_RAW",),
    (True, False): ("NET_ADMIN",),
    (True, True): ("NET_ADMIN", "NET_RAW"),
}
_TYPO_SIMILARITY = 0.85  # how similar a key must be to one that matters, to count as a typing mistake
_MAX_KEYS_COMPARED = 100


def read_namespace(ref: Ref, document: Field) -> Namespace:
    labels = read_labels(document["metadata"]["labels"]) | {NAMESPACE_NAME_LABEL: ref.name}
    other_mesh = _other_mesh(labels, document["metadata"]["annotations"])
    return Namespace(ref, labels, _read_mesh(document), read_access(document, inherits=False), other_mesh)


def _other_mesh(labels: Labels, annotations: Field) -> OtherMesh | None:
    if labels.get("istio.io/dataplane-mode") == "ambient":
        return OtherMesh.ISTIO_AMBIENT
    # Istio's injector looks at a revision's label only if the older label is absent.
    if labels.get("istio-injection", "enabled" if "istio.io/rev" in labels else None) == "enabled":
        return OtherMesh.ISTIO_SIDECARS
    return OtherMesh.LINKERD if annotations["linkerd.io/inject"].value in ("enabled", "ingress") else None


def read_service_account(ref: Ref, document: Field) -> ServiceAccount:
    return ServiceAccount(ref, _read_mesh(document))


def read_node(ref: Ref, document: Field) -> Node:
    spec = document["spec"].mapping()
    listed = [entry.mapping() for entry in document["status"].mapping()["addresses"].leniently().items()]
    addresses = [entry["address"] for entry in listed if entry["type"].text() in ("InternalIP", "ExternalIP")]
    networks = spec["podCIDRs"].items() or ([spec["podCIDR"]] if spec["podCIDR"].value else [])
    labels = read_labels(document["metadata"]["labels"])
    return Node(ref, labels, read_addresses(addresses), tuple(read_networks(networks)))


def read_address_claim(ref: Ref, document: Field) -> AddressClaim:
    """A claim with any error has no addresses."""
    listed = document["spec"].mapping("addresses")["addresses"]
    addresses = read_addresses(listed.items(most=MAX_CLAIMED))
    return AddressClaim(ref, () if document.failed else addresses)


def claim_document(node: str, addresses: Iterable[Address | str]) -> dict[str, Any]:
    """The manifest that `read_address_claim` reads."""
    spec = {"addresses": [str(address) for address in addresses]}
    return {"apiVersion": "watchword.dev/v1alpha1", "kind": "AddressClaim", "metadata": {"name": node}, "spec": spec}


def read_pod(ref: Ref, document: Field) -> Pod:
    metadata, spec, status = document["metadata"], document["spec"].mapping(), document["status"].mapping()
    labels = read_labels(metadata["labels"])
    if MESH_LABEL in labels:
        metadata["labels"][MESH_LABEL].warn("has no effect on a pod; label its Namespace or ServiceAccount")
    for key in ("serviceAccountName", "hostNetwork", "nodeName"):
        _checked_key(spec, key, besides="serviceAccount")
    account = spec["serviceAccountName"] if spec["serviceAccountName"].value else spec["serviceAccount"]
    # An init container that restarts is a sidecar, and serves for the pod's whole life.
    sidecars = [init for init in spec["initContainers"].items() if init["restartPolicy"].value == "Always"]
    containers = (*spec["containers"].items(), *sidecars)
    ports = [port for container in containers for port in container.mapping()["ports"].items()]
    mirror = metadata["annotations"][MIRROR_ANNOTATION]
    account_name = read_name(account) if account.value not in (None, "") else "default"
    return Pod(
        ref=ref,
        uid=mirror.text() or metadata["uid"].text(),
        labels=labels,
        service_account=STATIC_ACCOUNT if mirror.present else account_name,
        node=read_name(spec["nodeName"]) if spec["nodeName"].value not in (None, "") else "",
        addresses=read_addresses([entry.mapping()["ip"] for entry in status["podIPs"].items()] or [status["podIP"]]),
        ports=tuple(read_declared_port(port, "containerPort") for port in ports if port.mapping()["name"].value),
        host_ports=tuple(_read_host_port(port) for port in ports if port["hostPort"].value),
        host_network=spec["hostNetwork"].boolean(),
        finished=status["phase"].text() in FINISHED_PHASES,
        terminating=metadata["deletionTimestamp"].present,
        created=metadata["creationTimestamp"].text(),
        runtime_class=spec["runtimeClassName"].text(),
        capabilities=network_capabilities(container["securityContext"].value for container in containers),
        multi_homed=metadata["annotations"][NETWORKS_ANNOTATION].present,
        istio_redirected=metadata["annotations"][AMBIENT_ANNOTATION].value == "enabled",
        workload=workload_name(
            ref.name, _text(metadata.value, "generateName"), labels, *controller_of(metadata["ownerReferences"].value)
        ),
    )


def controller_of(owner_references: object) -> tuple[str, str]:
    """The kind and name of the owner that is marked as the controller, or else of one that does not say.

    Both are empty if there is none. They decide nothing, so a malformed list just counts as empty.
    """
    found = "", ""
    for owner in owner_references if isinstance(owner_references, list) else ():
        if isinstance(owner, dict) and owner.get("controller") is not False:
            found = _text(owner, "kind"), _text(owner, "name")
            if owner.get("controller"):
                break
    return found


def _text(mapping: object, key: str) -> str:
    value = mapping.get(key) if isinstance(mapping, dict) else None
    return value if isinstance(value, str) else ""


def network_capabilities(security_contexts: Iterable[Any]) -> tuple[str, ...]:
    """The capabilities with which some container could get round the rules in its pod. Most runtimes grant NET_RAW."""
    admin = raw = False
    for context in security_contexts:
        if not context:
            raw = True
            continue
        added, dropped = _listed(context, "add"), _listed(context, "drop")
        has_all = "ALL" in added or (isinstance(context, Mapping) and context.get("privileged") is True)
        admin |= has_all or "NET_ADMIN" in added
        raw |= has_all or "NET_RAW" in added or not ("NET_RAW" in dropped or "ALL" in dropped)
    return _CAPABILITIES[admin, raw]


def _listed(security_context: Any, key: str) -> list[str]:
    """The capabilities under `add` or `drop`. They decide nothing, so a malformed list just counts as empty."""
    try:
        return [name.upper().removeprefix("CAP_") for name in security_context["capabilities"][key]]
    except (AttributeError, LookupError, TypeError):
        return []


def read_declared_port(field: Field, number_key: str) -> DeclaredPort:
    number = read_port_number(field[number_key].required("a port"))
    return DeclaredPort(field["name"].text(), read_protocol(field["protocol"]), number)


def _read_host_port(field: Field) -> HostPort:
    address = next((ip for ip in read_addresses([field["hostIP"].leniently()]) if not ip.is_unspecified), None)
    numbers = (read_port_number(field[key].required("a port")) for key in ("hostPort", "containerPort"))
    return HostPort(address, read_protocol(field["protocol"]), *numbers)


def _read_mesh(document: Field) -> Mesh:
    label = _checked_key(document["metadata"]["labels"].mapping(), MESH_LABEL)
    if label.null:
        label.error("has no value; write disabled, audit or enforce")
    return label.choice(_MESH, Mesh.ENFORCE) if label.present or label.null else Mesh.DISABLED


def read_access(document: Field, *, inherits: bool) -> Access | None:
    """The access-policy annotation, or None if it is absent. With `inherits`, as on a Service, Inherit is None too."""
    annotation = _checked_key(document["metadata"]["annotations"].mapping(), ACCESS_ANNOTATION)
    if not (annotation.present or annotation.null):
        return None
    value = annotation.text().title()
    if value == "Inherit" and inherits:
        return None
    if value not in (Access.OPEN, Access.CLOSED):
        advice = "Open, Closed or Inherit" if inherits else "Open or Closed"
        annotation.warn(f"is {quote(annotation.value)}, which counts as Closed; write {advice}")
    return Access.OPEN if value == Access.OPEN else Access.CLOSED


def _checked_key(field: Field, key: str, besides: str = "") -> Field:
    """Return `field[key]`, and warn of any other key that looks like a misspelling of it, except `besides`.

    This is for mappings in which unknown keys are allowed, where a typing mistake would otherwise go unnoticed.
    """
    for other in itertools.islice(field.value, _MAX_KEYS_COMPARED) if isinstance(field.value, dict) else ():
        if other not in (key, besides) and _is_near(other, key):
            field[other].warn(f"means nothing to Watchword; did you mean {key}?")
    return field[key]


@functools.lru_cache(maxsize=1024)  # the same few keys come on object after object
def _is_near(word: str, key: str) -> bool:
    return closest(word, [key], _TYPO_SIMILARITY) is not None
