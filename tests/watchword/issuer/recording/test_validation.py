"""What is refused of a report, and what is repaired."""

from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from policy.objects import STATIC_ACCOUNT
from tests.watchword.issuer.recording.flows import DENY, NOW, egress, ingress
from watchword.issuer.recording.validation import InvalidFlowError, checked
from watchword.observability.flow_record import RecordedEnd

RETENTION = timedelta(days=30)
GOOD = egress("shop/web", "shop/db", answer=DENY, dialled="shop/svc/db:80")


def with_key(**fields):
    return replace(GOOD, key=replace(GOOD.key, **fields))


@pytest.mark.parametrize(
    "flow",
    [
        GOOD,
        with_key(peer=RecordedEnd("shop", "job/migrate-*", "default"), dialled="[fd00::1]:80"),
        with_key(peer=RecordedEnd("shop", "runner-*", "default")),
        with_key(peer=RecordedEnd("lab", "mirror", STATIC_ACCOUNT)),
        with_key(peer=RecordedEnd(address="fd00::1")),
        with_key(peer=RecordedEnd(identity="spiffe://partner.example/a/B")),
        with_key(peer=RecordedEnd(node="ip-10-0-0-1.ec2.internal")),
        with_key(answer=replace(DENY, policy="quarantine.shop.web", rule="für alle")),
    ],
)
def test_an_honest_flow_is_unchanged(flow):
    assert checked(flow, NOW, RETENTION) == flow


@pytest.mark.parametrize(
    ("flow", "field"),
    [
        (replace(GOOD, count=-1), "count"),
        (replace(GOOD, count=2**63 - 1), "count"),
        (replace(GOOD, pod="web\n"), "pod"),
        (replace(GOOD, last_seen=NOW.replace(tzinfo=None)), "time zone"),
        (replace(GOOD, last_seen=datetime.min.replace(tzinfo=UTC)), "lastSeen"),
        (with_key(port=65536), "port"),
        (with_key(outcome="\x1b[2J"), "outcome"),
        (with_key(dialled="db, see the admin"), "dialled"),
        (ingress("shop/web", "shop/db", dialled="10.0.0.1:80"), "direction"),
        (with_key(peer=RecordedEnd("../x", "db")), "peer.namespace"),
        (with_key(peer=RecordedEnd("", "db")), "peer.workload"),
        (with_key(peer=RecordedEnd("shop", "<b>db</b>")), "peer.workload"),
        (with_key(peer=RecordedEnd("shop", "db", "a b")), "peer.serviceAccount"),
        (with_key(peer=RecordedEnd(node="a\n")), "peer.node"),
        (with_key(peer=RecordedEnd(identity="https://example.org")), "peer.identity"),
        (with_key(peer=RecordedEnd(address="10.0.0.256")), "peer.address"),
        (with_key(peer=RecordedEnd(address="fe80::1%\n")), "peer.address"),
        (with_key(answer=replace(DENY, policy="a/b/c")), "policy"),
        (with_key(audit=replace(DENY, kind="a b")), "kind"),
    ],
)
def test_what_no_honest_agent_writes_is_refused(flow, field):
    with pytest.raises(InvalidFlowError, match=f"bad {field}$"):
        checked(flow, NOW, RETENTION)


def test_what_a_tenant_or_a_clock_can_make_odd_is_repaired():
    odd = with_key(answer=replace(DENY, rule="a\nb\u202e"), peer=RecordedEnd(domain_name="x\x00.example"))
    odd = replace(odd, first_seen=datetime.min.replace(tzinfo=UTC), last_seen=datetime.max.replace(tzinfo=UTC))
    flow = checked(odd, NOW, RETENTION)
    assert (flow.key.answer.rule, flow.key.peer.domain_name) == ("a?b?", "x?.example")
    assert (flow.first_seen, flow.last_seen) == (NOW - RETENTION, NOW)


async def test_a_flow_that_cannot_be_read_does_not_spoil_its_batch(autojump_clock, server):
    server.report("a", replace(with_key(answer=replace(DENY, step="unheard-of")), count=4), GOOD)
    async with server.issuer():
        await server.settle()
    assert (server.record("shop/web").flows, server.coverage("shop").refused) == ([GOOD], 4)
