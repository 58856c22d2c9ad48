"""Deciding a pod's egress to a Service or a host port, before the address has been translated.

The node table sees a connection after translation, and so decides it for the one endpoint that was picked. A pod table
sees only the frontend, and cannot know which endpoint the CNI will pick. So it allows the connection only if every
endpoint is allowed.
"""

from typing import NamedTuple

from policy.addresses import Address
from policy.ambient import should_be_hbone
from policy.cluster import Cluster
from policy.decide import Answer, decide
from policy.flow import Direction, Endpoint, Flow
from policy.frontends import PodTarget, ServiceTarget, Target
from policy.objects import EndpointSlice
from policy.ports import Protocol


class Dialled(NamedTuple):
    """The address, protocol and port to which a pod sends. It may or may not be a frontend."""

    address: Address
    protocol: Protocol
    port: int


class Translation(NamedTuple):
    """The objects that say where a frontend leads. They are cheap to compare, unlike the endpoints in them."""

    target: Target
    slices: tuple[EndpointSlice, ...]


class FrontendDecision(NamedTuple):
    """The answer for a frontend, with the flow to the endpoint that settles it."""

    flow: Flow
    answer: Answer
    mixed: bool  # some endpoints are allowed and some are denied, so the answer is a denial
    needs_mtls: bool  # some endpoint may be reached only by a tunnel, which never goes by way of a frontend


def translation_of(cluster: Cluster, node: str, dialled: Dialled) -> Translation | None:
    """What this node translates a destination to. None if it leaves it as it is."""
    end = cluster.endpoint(dialled.address)
    if end.node and end.node.ref.name != node:  # that node translates its own ports, after this pod's egress
        return None
    target = cluster.frontends.target(end, dialled.port, dialled.protocol)
    if target is None:
        return None
    return Translation(target, () if isinstance(target, PodTarget) else tuple(cluster.slices_of(target.service.ref)))


def endpoints_behind(
    translation: Translation, node: str, version: int, *, unready_too: bool = False
) -> list[tuple[Address, int]]:
    """Every address and port that the CNI may pick. Topology hints are ignored, since not every CNI follows them."""
    target = translation.target
    if isinstance(target, PodTarget):
        return [(address, target.port) for address in target.pod.addresses if address.version == version]
    local = target.service.internally_local and not target.external
    return [
        (backend.address, declared.number)
        for endpoints in translation.slices
        for declared in endpoints.ports
        if (declared.name, declared.protocol) == (target.port.name, target.port.protocol)
        for backend in endpoints.backends
        if backend.address.version == version
        and (backend.ready or backend.serving or unready_too)
        and (not local or backend.node == node)
    ]


def decide_frontend(
    cluster: Cluster, source: Endpoint, dialled: Dialled, *, is_open: bool = False
) -> FrontendDecision | None:
    """Decide egress to a frontend. None if it is no frontend or has no endpoints.

    A flow that `is_open` may be with an endpoint that is no longer ready. It is not held against it that some endpoint
    has no known pod, as happens for a moment in every rollout. It is in plaintext, whatever a new flow would be.
    """
    assert source.pod is not None
    node, version = source.pod.node, dialled.address.version
    translation = translation_of(cluster, node, dialled)
    if translation is None:
        return None
    behind = endpoints_behind(translation, node, version, unready_too=is_open)
    flows = [Flow.new(source, cluster.endpoint(address), dialled.protocol, port) for address, port in behind]
    if is_open:
        flows = [flow.in_plaintext() for flow in flows if not flow.destination.unowned]
    if not flows:
        return None
    # A tenant can list any address as an external IP, and can make the CNI ignore it. So it must be allowed too.
    target = translation.target
    if isinstance(target, ServiceTarget) and target.external and dialled.address in target.service.external_addresses:
        flows.append(Flow.new(source, cluster.endpoint(dialled.address), dialled.protocol, dialled.port))
    answers = [(flow, decide(cluster, flow, Direction.EGRESS)) for flow in flows]
    flow, answer = min(answers, key=lambda pair: pair[1].allowed)
    mixed = not answer.allowed and any(other.allowed for _, other in answers)
    needs_mtls = any(each.mtls or should_be_hbone(each, Direction.EGRESS) for each in flows)
    return FrontendDecision(flow, answer, mixed, needs_mtls)
