"""Counting the allowed flows that no proxy carries, for the flow record. They get no line in the log."""

from typing import NamedTuple

from policy.ambient import is_link
from policy.decide import Answer, Step, decide
from policy.flow import Direction, Flow
from policy.ports import Protocol
from proxy.flow_counter import FlowCounter, destination_denial
from proxy.node_context import NodeContext


class FlowRoute(NamedTuple):
    """How a flow got to its destination. The default is for a client that dialled that very address."""

    translated: bool = False
    service: str = ""  # as NAMESPACE/svc/NAME:PORT, if it was translated and the Service is known


def count_allowed(context: NodeContext, flow: Flow, direction: Direction, route: FlowRoute) -> None:
    """Count a flow whose first packet a table has let through, unless a line of the log counts it."""
    if context.counted is None or _is_logged_by_proxy(context, flow, direction, route):
        return
    counter = allowed_counter(context, flow, direction, "direct", route)
    # An audit finding is logged. While the table observes, only those of the flows that policy allows are.
    if counter and (counter.audit is None or not decide(context.cluster, flow, direction).allowed):
        counter.count, counter.sampled = 1, True
        context.counted.append(counter)


def allowed_counter(
    context: NodeContext, flow: Flow, direction: Direction, outcome: str, route: FlowRoute
) -> FlowCounter | None:
    """A counter for a flow that has passed. None if policy has no say in it, or has denied it since."""
    cluster = context.cluster
    if not context.is_local(flow.subject(direction)):
        return None
    answer = decide(cluster, flow, direction, observe=context.observing)
    if not answer.allowed and context.observing:  # a table that observes stops nothing
        answer = Answer(True, Step.DEFAULT)
    if not answer.allowed or answer.step in (Step.SELF, Step.NODE):
        return None
    audited = decide(cluster, flow, direction, audit=True)
    may_be_denied = direction is Direction.EGRESS and outcome == "direct" and not context.observing
    return FlowCounter(
        flow=flow,
        direction=direction,
        answer=answer,
        outcome=outcome,
        audit=None if audited.allowed else audited,
        service=route.service,
        maybe_translated=route.translated,
        denied_by_destination=may_be_denied and destination_denial(cluster, flow, observing=False) is not None,
    )


def _is_logged_by_proxy(context: NodeContext, flow: Flow, direction: Direction, route: FlowRoute) -> bool:
    """The proxy logs every connection that it tunnels, and every other whose SYN it has held and decided."""
    if flow.mtls or is_link(context.cluster, flow):
        return True
    if flow.protocol is not Protocol.TCP or flow.subject(direction).address not in context.captured:
        return False
    peer = flow.peer(direction)
    # It leaves a Service with no enrolled endpoint to the node, undecided.
    return not route.translated and (peer.federated or peer.address in context.cluster.pod_networks)
