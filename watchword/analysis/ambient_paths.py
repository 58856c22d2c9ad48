"""What the agents enforce for TCP beside Istio's ambient mesh, where that differs from `decide` on the true port.

Two things can differ. Between two ambient pods, ztunnel sends every connection to port 15008, so that is the port
which is decided. And some connections fail although policy allows them, because they must be HBONE and cannot be. Their
denial names the TrustDomain that demands HBONE.
"""

from enum import StrEnum

from msgspec.structs import replace

from policy.ambient import is_link
from policy.cluster import Cluster
from policy.decide import Answer, Step, decide
from policy.federation import HBONE_PORT
from policy.flow import Direction, Endpoint, Flow
from policy.objects import Mesh, Ref
from policy.ports import Protocol
from watchword.analysis.mesh_labels import has_no_istio_proxy


class AmbientPath(StrEnum):
    """How the ambient mesh bears on a TCP connection between two pods, by the name that JSON output shows."""

    HBONE = "hbone"  # between an enrolled and an ambient pod. Both directions are decided at the true port
    ZTUNNEL = "ztunnel"  # between two ambient pods. Only port 15008 is decided, by address
    RESERVED_PORT = "reserved-port"  # the application's own port is 15008, which the proxy keeps for HBONE
    NO_ROOT = "no-root"  # the TrustDomain has no root that could vouch for the ambient pod
    OPTED_OUT = "opted-out"  # a pod counts as ambient because of its Namespace's labels, and has no ztunnel
    TRANSLATED = "translated"  # ztunnel sends plaintext to a node port or a load balancer, which leads to a meshed pod

    @property
    def fails(self) -> bool:
        """Whether the connection fails whatever policy says."""
        return self not in (AmbientPath.HBONE, AmbientPath.ZTUNNEL)


def has_ztunnel(end: Endpoint) -> bool:
    """Whether Istio's mesh carries a pod's TCP. It does so with or without a TrustDomain that covers the pod."""
    if end.pod is None or end.enrolled:
        return False
    return end.pod.istio_redirected or (end.ambient and not has_opted_out(end))


def has_opted_out(end: Endpoint) -> bool:
    """Whether the agents demand HBONE of a pod that has no proxy to speak it."""
    return end.ambient and end.pod is not None and has_no_istio_proxy(end.pod, end.namespace_labels)


def ambient_path(cluster: Cluster, flow: Flow, *, translated: bool = False) -> AmbientPath | None:
    """None if the ambient mesh has no bearing on the flow. `translated`: its client dialled a node port or the like."""
    source, destination = ends = flow.source, flow.destination
    if flow.protocol is not Protocol.TCP or source.has_owner_of(destination):
        return None
    if is_link(cluster, flow):
        return AmbientPath.RESERVED_PORT
    between_ambient = source.ambient and destination.ambient
    has_our_label = any(end.mesh is not Mesh.DISABLED for end in ends)
    if flow.via_ztunnel or (between_ambient and has_our_label and flow.port != HBONE_PORT):
        if any(map(has_opted_out, ends)):
            return AmbientPath.OPTED_OUT
        if translated:
            return AmbientPath.TRANSLATED
    if flow.via_ztunnel:
        bundle = cluster.federation.ambient
        return AmbientPath.HBONE if bundle and bundle.roots else AmbientPath.NO_ROOT
    return AmbientPath.ZTUNNEL if all(map(has_ztunnel, ends)) and not translated else None


def as_decided(flow: Flow, path: AmbientPath | None) -> Flow:
    """The flow that policy is asked about."""
    return replace(flow, port=HBONE_PORT) if path is AmbientPath.ZTUNNEL else flow


def enforced_answer(
    cluster: Cluster, flow: Flow, direction: Direction, path: AmbientPath | None, *, audit: bool = False
) -> Answer:
    """Like `decide`, for a flow that takes this path."""
    answer = decide(cluster, as_decided(flow, path), direction, audit=audit)
    if answer.allowed and path and path.fails and _fails_in(direction, flow, path):
        return Answer(False, Step.DEFAULT, Ref("TrustDomain", "", cluster.trust_domain))
    return answer


def _fails_in(direction: Direction, flow: Flow, path: AmbientPath) -> bool:
    """A proxy turns HBONE away at the first enrolled end. Plaintext is dropped by each table that demands HBONE."""
    if path in (AmbientPath.RESERVED_PORT, AmbientPath.NO_ROOT):
        return direction is (Direction.EGRESS if flow.source.enrolled else Direction.INGRESS)
    return flow.via_ztunnel or (flow.peer(direction).ambient and flow.subject(direction).mesh is not Mesh.DISABLED)
