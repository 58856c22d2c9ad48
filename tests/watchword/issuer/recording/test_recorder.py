"""The leader's rounds: each connection is counted once, whatever fails, and what is not recorded is counted too."""

from datetime import timedelta
from itertools import count, pairwise

import pytest
import trio
from msgspec.structs import replace
from structlog.testing import capture_logs

from tests.watchword.issuer.recording.flows import ALLOW, DENY, NOW, egress, end, ingress
from watchword.issuer.recording.writer import MAX_BYTES_PER_SECOND, MAX_WRITES_PER_SECOND
from watchword.kube.api import ApiError
from watchword.observability.flow_record import RecordedEnd


async def test_flows_add_up_and_outlive_their_pods_and_report(autojump_clock, server):
    async with server.issuer():
        server.report("a", egress("shop/web", "shop/db", count=2, age=timedelta(hours=2)))
        server.report("a", replace(egress("shop/web", "shop/db", count=3), sampled=True))
        await server.settle()
        server.delete("pods", "shop", "web")
        server.delete("flowreports", "", "a")
        writes = len(server.writes)
        await trio.sleep(3700)
    [flow] = server.record("shop/web").flows
    assert (flow.count, flow.sampled) == (5, True)
    assert (NOW - flow.first_seen, NOW - flow.last_seen) == (timedelta(hours=2), timedelta(minutes=1))
    assert len(server.writes) == writes  # an idle leader writes nothing


def report_a_bit_of_everything(server):
    flows = egress("shop/web", "pay/api", count=2, dialled="pay/svc/api:80"), egress("lab/probe", "shop/db", count=3)
    server.report("a", *flows, egress("pay/api", "shop/db", count=11), left_out={"shop": 5})
    server.report("b", ingress("shop/web", "pay/api", count=7), left_out={"shop": 13})


def assert_counted(server, times):
    counts = [server.count(name) for name in ("shop/web", "lab/probe", "pay/api")]
    counts.append(server.count("shop/web", for_administrators=True))
    counts += [server.coverage("shop").left_out, server.coverage("pay").refused]
    assert counts == [times * each for each in (2, 3, 7, 2, 18, 11)]


_WRITES_IN_A_ROUND = 11  # five records, four namespaces' coverage, two acknowledgements


@pytest.mark.parametrize("stop_after", range(_WRITES_IN_A_ROUND))
async def test_a_leader_may_stop_after_any_write(autojump_clock, server, stop_after):
    report_a_bit_of_everything(server)
    writes = count()
    with trio.move_on_after(60) as term:
        server.after_write = lambda *_: next(writes) == stop_after and term.cancel()
        async with server.issuer():
            await trio.sleep_forever()
    assert len(server.writes) == stop_after + 1
    report_a_bit_of_everything(server)
    async with server.issuer():
        await server.settle()
    assert_counted(server, 2)


@pytest.mark.parametrize("status", [0, 504])
@pytest.mark.parametrize("failing", range(_WRITES_IN_A_ROUND))
async def test_the_answer_to_any_write_may_be_lost(autojump_clock, server, failing, status):
    def lose_answer(*_):
        if next(writes) == failing:
            raise ApiError("timed out", status)

    writes, server.after_write = count(), lose_answer
    report_a_bit_of_everything(server)
    async with server.issuer():
        await server.settle()
        report_a_bit_of_everything(server)
        await server.settle()
    assert_counted(server, 2)


async def test_two_leaders_at_once_count_nothing_twice(autojump_clock, server):
    async with server.issuer(), server.issuer():
        for _ in range(3):
            report_a_bit_of_everything(server)
            await server.settle()
    assert_counted(server, 3)


async def test_a_report_that_is_deleted_and_written_again_is_not_counted_again(autojump_clock, server):
    async with server.issuer():
        server.report("a", egress("shop/web", "shop/db"))
        await server.settle()
        spec = server.objects["flowreports"]["", "a"]["spec"]
        server.delete("flowreports", "", "a")
        server.put("flowreports", "", "a", spec=spec)
        server.report("a", egress("shop/web", "shop/db"))
        await server.settle()
    assert server.count("shop/web") == 2


async def test_a_node_reports_only_for_its_own_pods_and_their_accounts(autojump_clock, server):
    another_account = RecordedEnd("shop", "web", "db")
    server.report("a", *(egress(client, "shop/db") for client in ("shop/web", "shop/db", another_account, "no/such")))
    with capture_logs() as logs:
        async with server.issuer():
            await server.settle()
    assert (server.count("shop/web"), server.record("shop/db")) == (1, None)
    assert [server.coverage(name).refused for name in ("shop", "watchword", "pay")] == [2, 1, 0]
    assert [(line["node"], line["flows"]) for line in logs if line["event"] == "reported flows refused"] == [("a", 3)]


@pytest.mark.parametrize(("hours", "accepted"), [(1, True), (25, False)])
async def test_a_replica_that_takes_over_knows_the_pods_that_have_lately_gone(
    autojump_clock, server, nursery, hours, accepted
):
    async with server.issuer(leads=False) as standby:
        await trio.sleep(2)
        server.add_pods("a", "shop/job")
        server.delete("pods", "shop", "job")
        await trio.sleep(hours * 3600)
        server.report("a", egress("shop/job", "shop/db"))
        nursery.start_soon(standby.lead)
        await server.settle()
    assert (bool(server.record("shop/job")), server.coverage("shop").refused) == (accepted, int(not accepted))


async def test_a_new_process_knows_the_pods_that_the_last_leader_knew(autojump_clock, server):
    async with server.issuer():
        server.report("a", egress("shop/web", "shop/db"))
        await server.settle()
    server.delete("pods", "shop", "web")
    server.report("a", egress("shop/web", "shop/db"))
    async with server.issuer():
        await server.settle()
    assert server.count("shop/web") == 2


@pytest.mark.parametrize("status", [403, 500])
async def test_a_namespace_that_refuses_writes_holds_up_nobody(autojump_clock, server, status):
    def refuse(_, namespace):
        if namespace == "lab":
            raise ApiError("refused by a quota or a webhook", status)

    server.before_write = refuse
    server.report("a", egress("shop/web", "shop/db"), egress("lab/probe", "lab/other", count=4))
    async with server.issuer():
        await server.settle()
    assert (server.count("shop/web"), server.coverage("watchword").left_out) == (1, 4)


async def test_a_fault_does_not_escape_and_recording_starts_again(autojump_clock, server):
    def fail_once(*_):
        server.before_write = lambda *_: None
        raise ZeroDivisionError

    server.before_write = fail_once
    server.report("a", egress("shop/web", "shop/db"))
    with capture_logs() as logs:
        async with server.issuer():
            await server.settle()
    assert ([line["event"] for line in logs], server.count("shop/web")) == (["flow record failed"], 1)


async def test_a_record_that_cannot_be_read_is_left_alone(autojump_clock, server):
    server.report("a", egress("shop/web", "shop/db"))
    async with server.issuer():
        await server.settle()
    [((namespace, name), document)] = server.objects["flowrecords"].items()
    document["spec"]["flows"][0]["key"]["answer"]["step"] = "of-a-later-version"
    server.report("a", egress("shop/web", "shop/db", count=3))
    async with server.issuer():
        await server.settle()
    assert (server.objects["flowrecords"][namespace, name], server.coverage("shop").left_out) == (document, 3)


async def test_flows_expire_and_a_longer_retention_does_not_claim_them(autojump_clock, server):
    old, new = (egress("shop/web", "shop/db", port, age=timedelta(days=days)) for port, days in ((1, 9), (2, 1)))
    server.report("a", old, new, egress("lab/probe", "lab/other", age=timedelta(days=9)))
    async with server.issuer():
        await server.settle()
    assert (len(server.record("shop/web").flows), server.coverage("shop").retention_days) == (2, 30)
    for report in server.objects["namespacereports"].values():
        report["spec"]["coverage"]["since"] = "2001-01-01T00:00:00Z"
    async with server.issuer(retention_days=7):
        await server.settle()
    assert (server.record("shop/web").flows, server.record("lab/probe")) == ([new], None)
    assert server.coverage("shop").since.year == 2001
    async with server.issuer():
        await server.settle()
        server.put("namespaces", "", "later")
        await server.settle()
    assert server.coverage("later") == server.coverage("shop")
    assert timedelta(days=6) < NOW - server.coverage("shop").since <= timedelta(days=7)


async def test_with_recording_off_the_records_stay_and_no_period_is_claimed(autojump_clock, server):
    server.report("a", egress("shop/web", "shop/db"))
    async with server.issuer():
        await server.settle()
    assert server.coverage("shop")
    server.report("a", egress("shop/web", "shop/db"))
    async with server.issuer(enabled=False):
        await trio.sleep(60)
    assert (server.count("shop/web"), server.coverage("shop")) == (1, None)


async def test_a_full_namespace_is_counted_and_leaves_room_and_turns_for_the_others(autojump_clock, server):
    crowd = [f"lab/w{number}" for number in range(60)]
    server.add_pods("a", *crowd)
    server.report("a", *(egress(name, "lab/probe") for name in crowd), egress("shop/web", "shop/db"))
    async with server.issuer(max_mebibytes=1):
        await server.settle()
    written = [namespace for _, plural, namespace, _ in server.writes if plural == "flowrecords"]
    assert (written[:2], written.count("lab"), server.coverage("lab").left_out) == (["lab", "shop"], 48, 12)


async def test_a_scan_cannot_use_up_the_room_of_the_namespace_that_it_scans(autojump_clock, server):
    victims = [f"shop/v{number}" for number in range(5)]
    server.add_pods("b", *victims)
    async with server.issuer(max_mebibytes=1, events=False):  # a namespace has room for 768 flows
        server.report("b", *(ingress(f"lab/x{n}", victim, 22, DENY) for victim in victims for n in range(200)))
        await server.settle()
        flows = [ingress(f"{namespace}/c{n}", "shop/db") for namespace in ("shop", "pay") for n in range(50)]
        server.report("b", *flows, ingress("lab/probe", "shop/db", 22, DENY))
        await server.settle()
    assert (server.count("shop/db"), server.coverage("shop").left_out) == (101, 0)
    assert [server.count(victim) + server.record(victim).left_out for victim in victims] == [200] * 5


async def test_writes_keep_to_their_rates(autojump_clock, server):
    crowd = [f"lab/w{number}" for number in range(20)]
    server.add_pods("a", *crowd)
    large = [ingress(f"shop/c{number}", name) for number in range(300) for name in crowd[:3]]
    server.report("a", *large, *(egress(name, "lab/probe") for name in crowd))
    async with server.issuer():
        await server.settle()
    assert max(size for *_, size in server.writes) > 5 * MAX_BYTES_PER_SECOND / MAX_WRITES_PER_SECOND
    for (time, *_, size), (next_time, *_) in pairwise(server.writes):
        assert next_time - time > 0.99 * max(1 / MAX_WRITES_PER_SECOND, size / MAX_BYTES_PER_SECOND)


@pytest.mark.parametrize(
    ("peer", "dialled"),
    [
        (end("pay/secret"), "10.244.2.7:443"),
        (end("pay/secret"), ""),
        (RecordedEnd(node="secret"), "10.99.0.12:443"),
        (RecordedEnd(identity="spiffe://cluster.local/ns/pay/sa/secret"), "10.244.2.7:443"),
        (RecordedEnd(address="192.0.2.77"), "pay/svc/api:443"),
        (RecordedEnd(address="192.0.2.77"), "*"),  # by way of some Service, but the agent cannot tell which
    ],
)
async def test_a_namespace_does_not_learn_who_is_behind_what_it_dialled(autojump_clock, server, peer, dialled):
    flow = egress("shop/web", peer, 8443, ALLOW, dialled=dialled, denied_by_destination=True, mtls=True)
    flow.key = replace(flow.key, predates_enrolment=True)
    server.report("a", flow)
    async with server.issuer():
        await server.settle()
    [own] = server.record("shop/web").flows
    redacted = replace(flow.key, peer=RecordedEnd(), port=0, dialled=dialled or "*")
    assert own.key == replace(redacted, mtls=False, predates_enrolment=False)
    assert server.record("shop/web", for_administrators=True).flows == [flow]
    readable = str([found for kind in server.objects.values() for (place, _), found in kind.items() if place == "shop"])
    assert server.events("shop")
    assert not any(secret in readable for secret in ("secret", "192.0.2.77", ":8443", " 8443"))


async def test_a_namespace_learns_its_own_peers_its_clients_and_the_outside(autojump_clock, server):
    flows = [
        egress("shop/web", "shop/db", dialled="shop/svc/db:80"),
        egress("shop/web", RecordedEnd(address="192.0.2.1"), dialled="192.0.2.1:80"),
        egress("shop/web", RecordedEnd(identity="spiffe://partner.example/billing")),
        ingress("pay/api", "shop/web", answer=DENY),
    ]
    server.report("a", *flows)
    async with server.issuer():
        await server.settle()
    assert (server.record("shop/web").flows, server.record("shop/web", for_administrators=True)) == (flows, None)
