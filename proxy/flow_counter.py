"""Counting connections for the lasting flow record, at the cost of one increment each.

A counter joins the node's queue when its count leaves zero. The agent empties that queue every second, and sets each
count back to zero. So the code that handles a connection never looks anything up in the record.
"""

from msgspec import Struct

from policy.cluster import Cluster
from policy.decide import Answer, decide
from policy.flow import Direction, Flow

OPENED_OUTCOMES = ("connected", "direct")


class FlowCounter(Struct, kw_only=True):
    """The connections of one flow that have had the same answer and outcome, since the agent last took the count."""

    flow: Flow
    direction: Direction
    answer: Answer
    outcome: str
    audit: Answer | None = None  # the other verdict that enforcing everything would give
    service: str = ""  # that the client dialled, as NAMESPACE/svc/NAME:PORT
    maybe_translated: bool = False  # with no `service`, the client may still have dialled some other address
    denied_by_destination: bool = False
    sampled: bool = False
    count: int = 0


def destination_denial(cluster: Cluster, flow: Flow, *, observing: bool) -> Answer | None:
    """The denial that the server's side gives a flow, as far as the client's agent can tell."""
    server = flow.destination
    if server.pod is None or server.agentless or (observing and not server.enrolled):
        return None
    answer = decide(cluster, flow, Direction.INGRESS, observe=observing)
    return None if answer.allowed else answer
