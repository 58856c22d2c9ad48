"""Cutting those open flows of a pod with a table that policy denies. This is the counterpart of unproxied/cut.py.

Cutting blocks, and runs in a worker thread. Deciding runs on the event loop, so the cluster may change meanwhile. Such
a change asks for another review.
"""

import socket
from collections.abc import Collection, Container, Iterable, Mapping
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from kernel.conntrack import Conntrack
from kernel.inet import Address
from kernel.sockdiag import TcpSocket, TcpSockets
from policy.ambient import decide_link, is_link
from policy.decide import Answer, decide
from policy.flow import Direction, Endpoint, Flow
from policy.frontend_decision import decide_frontend
from policy.nftables.hooks import CUT_LABEL
from policy.nftables.pod_layout import PROBED_LABEL, PodConnection, PodTableInputs
from policy.nftables.probes import PROBE_PORT
from policy.nftables.syntax import PROTOCOLS_BY_NUMBER
from proxy.capture import ztunnel
from proxy.connection_log import LoggedDecision, log_cut
from proxy.namespace_thread import run_in_namespace
from proxy.node_context import NodeContext
from proxy.pod_tables.flows import PodFlow, saw_first_packet
from proxy.sandbox import Sandbox

_FLOWS_PER_TURN = 10


async def review_flows(
    context: NodeContext,
    sandbox: Sandbox,
    inputs: PodTableInputs,
    flows: Iterable[PodFlow],
    vacated: Container[Address],
    *,
    audit: bool,
    blocked: Container[PodConnection | None],
) -> dict[PodConnection, TcpSocket]:
    """Cut those of the pod's flows that are denied, and end those with the `vacated` addresses.

    Returns the connections whose sockets could not be destroyed, which the table must block. Those that are `blocked`
    already are left alone.

    With `audit`, also log the flows that an audited policy would deny, or that stay in plaintext after an enrolment.
    """
    to_cut, to_end = [], []
    for number, found in enumerate(flows):
        if number % _FLOWS_PER_TURN == 0:
            await context.background_pause.wait()
        if found.connection in blocked or (found.direction is Direction.INGRESS and found.peer in inputs.own_node):
            continue
        if inputs.subject is None or found.peer in vacated or _is_stray(found):
            if not found.is_tunnel:  # a tunnel's guards end it
                to_end.append(found)
            continue
        subject = replace(inputs.subject, address=sandbox.address_like(found.peer))
        if posing := _posing_link(context, subject, found):
            to_cut.append(found)
            log_cut(posing.in_plaintext(), found.ends.source_port, found.direction, ztunnel.NOT_A_LINK)
            continue
        decided = _decide(context, subject, found)
        if decided is None:
            continue
        flow, answer = decided
        if answer.allowed and found.is_cut:
            to_end.append(found)  # which deletes its entry, so that a UDP flow resumes
        elif answer.allowed and audit:
            _log_if_finding(context, found, flow, answer)
        elif not (answer.allowed or found.is_tunnel or context.observing):
            if found.connection or not found.is_cut:  # a connection is cut again, to learn whether its socket is left
                to_cut.append(found)
            if not found.is_cut:
                LoggedDecision(context, flow, found.direction, answer, by="table").log(found.ends.source_port, "cut")
    if not (to_cut or to_end):
        return {}
    return await run_in_namespace(sandbox.namespace, partial(_cut, to_cut, to_end))


async def ended_among(sandbox: Sandbox, blocked: Mapping[PodConnection, TcpSocket]) -> set[PodConnection]:
    """Those of the blocked connections whose sockets have gone."""

    def look_up() -> set[PodConnection]:
        with closing(TcpSockets()) as sockets:
            return {
                connection
                for connection, sock in blocked.items()
                if (found := sockets.find(sock.ends)) is None or found.cookie != sock.cookie
            }

    return await run_in_namespace(sandbox.namespace, look_up) if blocked else set()


def _is_stray(found: PodFlow) -> bool:
    """Whether it is a datagram that is no real flow: a self-test's probe, or one like it that is older than the table.

    Anyone can imitate a probe. So one that the table has let in counts as a flow as soon as it has a reply.
    """
    if found.entry is None or found.protocol == socket.IPPROTO_TCP:
        return False
    if saw_first_packet(found.entry):
        return found.entry.has_label(PROBED_LABEL) and not found.entry.has_reply
    return not found.entry.has_reply or PROBE_PORT in (found.ends.source_port, found.ends.destination_port)


def _decide(context: NodeContext, subject: Endpoint, found: PodFlow) -> tuple[Flow, Answer] | None:
    """None for a flow by way of a cluster IP that has no endpoint at present, since its far end is then unknown."""
    cluster, dialled = context.cluster, found.dialled
    decision = decide_frontend(cluster, subject, dialled, is_open=True) if dialled else None
    if decision:
        return replace(decision.flow, mtls=False), decision.answer
    if dialled and dialled.address in cluster.frontends.service_networks():
        return None
    flow = _as_new(context, subject, found)
    if is_link(cluster, flow):
        return flow, decide_link(cluster, flow, found.direction)
    flow = replace(flow, mtls=True) if found.is_tunnel else flow.in_plaintext()
    return flow, decide(cluster, flow, found.direction)


def _posing_link(context: NodeContext, subject: Endpoint, found: PodFlow) -> Flow | None:
    """The flow, if it is an enrolled application's own and the tables would take it for a link."""
    if not (found.is_applications_on_hbone_port and subject.enrolled) or context.observing:
        return None
    flow = _as_new(context, subject, found)
    return flow if is_link(context.cluster, flow) else None


def _as_new(context: NodeContext, subject: Endpoint, found: PodFlow) -> Flow:
    peer = context.cluster.endpoint(found.peer)
    source, destination = (peer, subject) if found.direction is Direction.INGRESS else (subject, peer)
    flow = Flow.new(source, destination, PROTOCOLS_BY_NUMBER.get(found.protocol), found.ends.destination_port)
    return context.cluster.with_learnt_names(flow, is_open=True)


def _log_if_finding(context: NodeContext, found: PodFlow, flow: Flow, answer: Answer) -> None:
    """Decide the flow as if it were new, since that is what a rule must allow, but log it as it is on the wire."""
    if flow.source.federated or flow.destination.federated or is_link(context.cluster, flow):
        return  # only the proxy knows an HBONE peer's identity, and the true port
    as_new = Flow.new(flow.source, flow.destination, flow.protocol, flow.port)
    decision = LoggedDecision(context, as_new, found.direction, answer, by="table", seen=flow)
    if decision.has_audit_finding or flow.predates_enrolment:
        decision.log(found.ends.source_port, "open")


def _cut(to_cut: Collection[PodFlow], to_end: Collection[PodFlow]) -> dict[PodConnection, TcpSocket]:
    """Destroy the flows' TCP sockets. Then label the entries of the first kind, and delete those of the second.

    Returns the connections that still have a socket.
    """
    with closing(TcpSockets()) as sockets, closing(Conntrack()) as conntrack:
        undestroyed = {}
        for flow in (*to_cut, *to_end):
            if flow.connection:
                keys = (flow.entry.original, flow.entry.reply) if flow.entry else (flow.ends, flow.ends.reversed())
                for found in filter(None, map(sockets.find, keys)):
                    if not sockets.try_destroy(found):
                        undestroyed[flow.connection] = found
        for entry in (flow.entry for flow in to_end if flow.entry):
            conntrack.delete(entry)
        for entry in (flow.entry for flow in to_cut if flow.entry):
            conntrack.label_or_delete(entry, CUT_LABEL)
        return undestroyed
