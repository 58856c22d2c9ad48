"""One line for each connection or denial."""

import structlog

from policy.decide import Answer, decide
from policy.flow import Direction, Flow
from proxy.view import View

log = structlog.get_logger()


def log_connection(
    view: View, flow: Flow, source_port: int, direction: Direction, answer: Answer, outcome: str, **more: object
) -> None:
    audited = decide(view.cluster, flow, direction, audit=True, observe=view.observing)
    if audited.allowed != answer.allowed:
        more["audit"] = {"finding": f"would be {'allowed' if audited.allowed else 'denied'}", **audited.fields()}
    if view.observing and answer.allowed and not (enforced := decide(view.cluster, flow, direction)).allowed:
        log_observation(flow, source_port, direction, enforced)
    log.info("connection", **_describe(flow, source_port, direction), **answer.fields(), outcome=outcome, **more)


def log_observation(flow: Flow, source_port: int, direction: Direction, denial: Answer) -> None:
    log.info("would be denied", **_describe(flow, source_port, direction), **denial.fields())


def log_cut(flow: Flow, source_port: int, direction: Direction, reason: str) -> None:
    log.info("connection cut", **_describe(flow, source_port, direction), reason=reason)


def log_tunnel_failure(flow: Flow, source_port: int, direction: Direction, reason: object) -> None:
    log.warning("tunnel failed", **_describe(flow, source_port, direction), reason=str(reason))


def _describe(flow: Flow, source_port: int, direction: Direction) -> dict[str, object]:
    return {
        "direction": direction.value,
        "protocol": flow.protocol,
        "source": {**flow.source.fields(), "port": source_port},
        "destination": {**flow.destination.fields(), "port": flow.port},
        "mtls": flow.mtls,
    }
