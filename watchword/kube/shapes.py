"""The fields of each kind that the readers use. Decoding into these skips the rest without building it."""

from typing import Any, TypedDict


class Metadata(TypedDict, total=False):
    """An object's metadata, without bulky fields such as managedFields."""

    name: str
    namespace: str
    uid: str
    resourceVersion: str
    generation: int
    labels: dict[str, str]
    annotations: dict[str, str]
    creationTimestamp: str | None
    deletionTimestamp: str


class MetadataShape(TypedDict, total=False):
    """An object of which only the metadata is read."""

    metadata: Metadata


class FullShape(MetadataShape, total=False):
    """A whole object. Policies need this, so that an unknown field is noticed. Small or rare kinds use it too."""

    spec: Any
    status: Any
    data: Any


class _SecurityContext(TypedDict, total=False):
    privileged: bool
    capabilities: Any


class _Container(TypedDict, total=False):
    securityContext: _SecurityContext | None
    ports: Any
    restartPolicy: str


class _PodSpec(TypedDict, total=False):
    serviceAccountName: str
    nodeName: str
    hostNetwork: bool
    runtimeClassName: str
    containers: list[_Container] | None
    initContainers: list[_Container] | None


class _PodStatus(TypedDict, total=False):
    phase: str
    podIPs: Any


class _Owner(TypedDict, total=False):
    kind: str
    name: str
    controller: bool | None


class _PodMetadata(Metadata, total=False):
    generateName: str
    ownerReferences: list[_Owner] | None


class PodShape(TypedDict, total=False):
    """The parts of a Pod that give its identity, workload, node, addresses and named ports."""

    metadata: _PodMetadata
    spec: _PodSpec
    status: _PodStatus


class _NodeSpec(TypedDict, total=False):
    podCIDRs: Any


class _NodeStatus(TypedDict, total=False):
    addresses: Any


class NodeShape(MetadataShape, total=False):
    """The parts of a Node that give its own addresses and its pods' ranges."""

    spec: _NodeSpec
    status: _NodeStatus


class _CiliumIpam(TypedDict, total=False):
    podCIDRs: Any


class _CiliumNodeSpec(TypedDict, total=False):
    ipam: _CiliumIpam


class CiliumNodeShape(MetadataShape, total=False):
    """The part of a CiliumNode that gives its pods' ranges. The rest can list every address, and change with each."""

    spec: _CiliumNodeSpec


class _Endpoint(TypedDict, total=False):
    addresses: Any
    conditions: Any
    hints: Any
    nodeName: str


class EndpointSliceShape(MetadataShape, total=False):
    """The parts of an EndpointSlice that say where a Service's traffic goes."""

    addressType: str
    endpoints: list[_Endpoint] | None
    ports: Any
