"""Checking one flow of a node's report. The node may have been taken over, so nothing in it is trusted.

A flow is refused if an honest agent could not have written it. What a tenant or a wrong clock can make odd is repaired
instead, since otherwise a tenant could keep connections out of the record by the name of a rule.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_network

from msgspec.structs import replace

from policy.flow import Direction
from policy.objects import STATIC_ACCOUNT
from policy.ports import MAX_PORT
from watchword.observability.flow_record import FlowKey, RecordedAnswer, RecordedEnd, RecordedFlow

MAX_REPORTED_COUNT = 10**10  # more connections than a node can open between two reports
_MAX_RULE_LENGTH, _MAX_DOMAIN_NAME_LENGTH = 320, 255  # as the CRDs allow

_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}"
# Each of these also matches the empty text.
_NAMESPACE = re.compile(r"([a-z0-9][a-z0-9-]{0,62})?")
_OBJECT_NAME = re.compile(f"({_NAME})?")
_ACCOUNT = re.compile(f"({_NAME}|{STATIC_ACCOUNT})?")
_WORKLOAD = re.compile(rf"(([a-z0-9]{{1,63}}/)?{_NAME}\*?)?")
_IDENTITY = re.compile(r"(spiffe://[A-Za-z0-9._/-]{1,2039})?")
_ADDRESS = re.compile(r"[0-9a-f:./]{0,49}")
_POLICY = re.compile(f"(([a-z0-9-]{{1,63}}/)?{_NAME})?")
_WORD = re.compile(r"[A-Za-z-]{0,63}")
_DIALLED = re.compile(r"[][a-z0-9.:/*-]{0,320}")


class InvalidFlowError(ValueError):
    """A flow cannot be believed. The message names the field, and never quotes it."""


def checked(flow: RecordedFlow, now: datetime, retention: timedelta) -> RecordedFlow:
    """Return the flow as it may be recorded, or raise InvalidFlowError."""
    _require(0 <= flow.count <= MAX_REPORTED_COUNT, "count")
    _require(_OBJECT_NAME.fullmatch(flow.pod), "pod")
    _require(flow.first_seen.tzinfo and flow.last_seen.tzinfo, "time zone")
    _require(flow.last_seen >= now - retention, "lastSeen")
    # A time in the future would keep a flow from ever expiring.
    last_seen = min(flow.last_seen, now)
    first_seen = min(max(flow.first_seen, now - retention), last_seen)
    return replace(flow, key=_checked_key(flow.key), first_seen=_in_utc(first_seen), last_seen=_in_utc(last_seen))


def _checked_key(key: FlowKey) -> FlowKey:
    _require(0 <= key.port <= MAX_PORT, "port")
    _require(key.outcome and _WORD.fullmatch(key.outcome), "outcome")
    _require(_DIALLED.fullmatch(key.dialled), "dialled")
    _require(key.direction is Direction.EGRESS or not (key.dialled or key.denied_by_destination), "direction")
    subject, peer = key.subject, _checked_peer(key.peer)
    return replace(
        key,
        subject=RecordedEnd(subject.namespace, subject.workload, subject.service_account, ambient=subject.ambient),
        peer=peer,
        answer=_checked_answer(key.answer),
        audit=key.audit and _checked_answer(key.audit),
    )


def _checked_peer(peer: RecordedEnd) -> RecordedEnd:
    _require(_NAMESPACE.fullmatch(peer.namespace), "peer.namespace")
    _require(_WORKLOAD.fullmatch(peer.workload) and (peer.namespace or not peer.workload), "peer.workload")
    _require(_ACCOUNT.fullmatch(peer.service_account), "peer.serviceAccount")
    _require(_OBJECT_NAME.fullmatch(peer.node), "peer.node")
    _require(_IDENTITY.fullmatch(peer.identity), "peer.identity")
    _require(not peer.address or _is_address(peer.address), "peer.address")
    return replace(peer, domain_name=_printable(peer.domain_name, _MAX_DOMAIN_NAME_LENGTH))


def _checked_answer(answer: RecordedAnswer) -> RecordedAnswer:
    _require(_WORD.fullmatch(answer.kind), "kind")
    _require(_POLICY.fullmatch(answer.policy), "policy")
    return replace(answer, rule=_printable(answer.rule, _MAX_RULE_LENGTH))


def _is_address(text: str) -> bool:
    with suppress(ValueError):
        return bool(_ADDRESS.fullmatch(text) and ip_network(text))
    return False


def _printable(text: str, max_length: int) -> str:
    text = text[:max_length]
    return text if text.isprintable() else "".join(letter if letter.isprintable() else "?" for letter in text)


def _in_utc(time: datetime) -> datetime:
    return time.astimezone(UTC).replace(microsecond=0)


def _require(condition: object, field: str) -> None:
    if not condition:
        raise InvalidFlowError(f"a flow has a bad {field}")
