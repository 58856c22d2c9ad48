"""A flow of the lasting record, in the shape of a log line, so that the same code filters, sums and suggests from both.

A record is untrusted input, as a log is, and `suggest` writes its values into policies. So `line_of` checks them all.
"""

import re
from datetime import UTC, datetime
from typing import Any

from identity.spiffe import SpiffeID
from policy.addresses import parse_address
from policy.flow import Direction
from policy.objects import STATIC_ACCOUNT
from policy.ports import MAX_PORT
from watchword.analysis.flows.record import (
    LOGGED_DOMAIN_NAME,
    NAME,
    LoggedAccount,
    LoggedAudit,
    LoggedEnd,
    LogRecord,
)
from watchword.observability.flow_record import ANY, RecordedAnswer, RecordedEnd, RecordedFlow

_NAME = re.compile(NAME)
_WORKLOAD = re.compile(r"(?:[a-z][a-z0-9]{0,62}/)?[a-z0-9][a-z0-9.*-]{0,253}")
_DIALLED_SERVICE = re.compile(f"({NAME})/svc/({NAME})")
_MAX_COUNT = 1 << 63


class SummedEnd(LoggedEnd, kw_only=True):
    """An end of a recorded flow. For a workload, `pod` is its name, as in shop/deploy/web, and it has no address."""

    workload_account: LoggedAccount | None = None
    # For a server that a tenant's record does not name: what the client dialled, with no port.
    dialled: str | None = None

    def __post_init__(self) -> None:
        """The checks of a log's end do not apply. `line_of` has made this one's."""

    @property
    def account(self) -> LoggedAccount | None:
        return self.workload_account

    @property
    def service(self) -> str | None:
        match = _DIALLED_SERVICE.fullmatch(self.dialled or "")
        return "/".join(match.groups()) if match else None

    @property
    def withheld(self) -> bool:
        return self.dialled is not None

    @property
    def name(self) -> str:
        dialled = "(withheld)" if self.dialled == ANY else self.dialled
        return dialled or self.pod or self.node or self.address or self.identity or self.domain_name or "(others)"


class SummedLine(LogRecord, kw_only=True):
    """The connections of one recorded flow. Its `time` is that of the latest."""

    first_seen: datetime
    connections: int
    sampled: bool  # not every connection was counted
    refused_by_server: bool

    @property
    def count(self) -> int:
        return self.connections

    @property
    def denied_by_destination(self) -> bool:
        return self.refused_by_server

    @property
    def port(self) -> str:
        return f"others/{self.protocol}" if self.protocol and not self.destination.port else super().port


def line_of(flow: RecordedFlow) -> SummedLine:
    """Raises ValueError if the flow has a value that no agent would report."""
    key = flow.key
    if not (0 <= key.port <= MAX_PORT and 0 <= flow.count < _MAX_COUNT):
        raise ValueError("its port or its count is out of range")
    egress = key.direction is Direction.EGRESS
    subject, peer = _end_of(key.subject), _end_of(key.peer)
    source, destination = (subject, peer) if egress else (peer, subject)
    destination.port = key.port
    if egress and key.dialled and key.peer == RecordedEnd():  # a tenant's copy of a flow that leaves its namespace
        peer.dialled, peer.port = _split_dialled(key.dialled)
    audit = None
    if key.audit:
        audit = LoggedAudit(
            finding="would be allowed" if key.audit.verdict == "allow" else "would be denied", **_answer(key.audit)
        )
    return SummedLine(
        **_answer(key.answer),
        time=in_utc(flow.last_seen),
        event="connection",
        node="",
        direction=key.direction,
        protocol=key.protocol,
        source=source,
        destination=destination,
        mtls=key.mtls,
        outcome=key.outcome,
        audit=audit,
        predates_enrolment=key.predates_enrolment,
        first_seen=in_utc(flow.first_seen),
        connections=flow.count,
        sampled=flow.sampled,
        refused_by_server=egress and key.denied_by_destination,
    )


def in_utc(time: datetime) -> datetime:
    if time.tzinfo is None:
        raise ValueError("a time must have a zone")
    if not 1 < time.year < datetime.max.year:  # arithmetic on it could overflow
        raise ValueError("a time is out of range")
    return time.astimezone(UTC)


def _answer(answer: RecordedAnswer) -> dict[str, Any]:
    named = {"kind": answer.kind, "policy": answer.policy, "rule": answer.rule}
    return {"verdict": answer.verdict, "step": answer.step} | {name: value or None for name, value in named.items()}


def _end_of(recorded: RecordedEnd) -> SummedEnd:
    end = SummedEnd("", 0, None, None, ambient=recorded.ambient)
    if recorded.namespace or recorded.workload or recorded.service_account:
        account = recorded.service_account
        end.workload_account = LoggedAccount(
            _checked(recorded.namespace, _NAME, "a namespace"),
            account if account == STATIC_ACCOUNT else _checked(account, _NAME, "a ServiceAccount"),
        )
        end.pod = f"{recorded.namespace}/{_checked(recorded.workload, _WORKLOAD, 'a workload')}"
        return end
    if recorded.identity:
        if not SpiffeID.parse(recorded.identity).path:
            raise ValueError("an identity must name a workload")
        end.identity, end.federated = recorded.identity, True
    if recorded.node:
        end.node = _checked(recorded.node, _NAME, "a node")
    if recorded.domain_name:
        end.domain_name = _checked(recorded.domain_name, LOGGED_DOMAIN_NAME, "a host in DNS")
    if recorded.address:
        end.address = str(parse_address(recorded.address))
    return end


def _split_dialled(dialled: str) -> tuple[str, int]:
    """The Service, address or DNS name, or else ANY, and the port. That is zero if there is none."""
    match = re.fullmatch(r"(?:\[(.+)\]|(.+)):([0-9]{1,5})", dialled)
    host, port = (match[1] or match[2], int(match[3])) if match else (dialled, 0)
    if port > MAX_PORT:
        raise ValueError("the port that was dialled is out of range")
    is_name = host == ANY or _DIALLED_SERVICE.fullmatch(host) or LOGGED_DOMAIN_NAME.fullmatch(host)
    return host if is_name else str(parse_address(host)), port


def _checked(text: str, pattern: re.Pattern[str], noun: str) -> str:
    if not pattern.fullmatch(text):
        raise ValueError(f"{text[:40]!r} is not the name of {noun}")
    return text
