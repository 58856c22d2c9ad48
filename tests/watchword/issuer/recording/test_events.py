"""What the Events of denials say, where, and how many there are."""

import pytest
import trio

from policy.steps import Step
from tests.watchword.issuer.recording.flows import DENY, egress, ingress
from watchword.issuer.recording.denials import denials
from watchword.issuer.recording.events import CLUSTER_INTERVAL, MAX_WAITING, SOURCE_BURST, SOURCE_INTERVAL
from watchword.observability.flow_record import RecordedAnswer, RecordedEnd

ISOLATED = RecordedAnswer("deny", Step.NETWORK_POLICY, "NetworkPolicy", "pay/closed")
BY_DEFAULT = RecordedAnswer("deny", Step.DEFAULT)


async def test_a_denial_within_a_namespace_makes_one_event_that_counts(autojump_clock, server):
    async with server.issuer():
        for _ in range(2):
            server.report("a", egress("shop/web", "shop/db", 5432, denied_by_destination=True, count=2))
            server.report("b", ingress("shop/web", "shop/db", 5432, DENY, count=2), ingress("shop/web", "shop/db"))
            await server.settle()
    message = "shop/web to shop/db 5432/TCP denied by IdentityPolicy shop/strict (ingress: rule no-web)"
    assert server.events("shop") == {message: 4}
    [event] = server.objects["events"].values()
    assert event["involvedObject"]["uid"] == server.objects["pods"]["shop", "db"]["metadata"]["uid"]


async def test_across_namespaces_the_sender_learns_only_what_it_dialled(autojump_clock, server):
    server.report(
        "a",
        egress("shop/web", "pay/api", 8443, dialled="pay/svc/front:443", denied_by_destination=True),
        egress("shop/web", "pay/api", 22, DENY, dialled="10.244.2.7:22"),
    )
    server.report("b", ingress("shop/web", "pay/api", 8443, ISOLATED))
    async with server.issuer():
        await server.settle()
    assert set(server.events("shop")) == {
        "shop/web to pay/svc/front:443/TCP denied by the destination",
        "shop/web to 10.244.2.7:22/TCP denied by IdentityPolicy shop/strict (egress: rule no-web)",
    }
    assert set(server.events("pay")) == {
        "shop/web to pay/api 8443/TCP denied by NetworkPolicy pay/closed (ingress: no rule allows it)"
    }
    assert server.events("watchword") == {}


@pytest.mark.parametrize(
    ("flow", "start"),
    [
        (ingress(RecordedEnd(node="n1"), "a/b", 0, BY_DEFAULT), "node n1 to a/b (various TCP ports) denied by default"),
        (
            ingress(RecordedEnd(), "a/b", 0, BY_DEFAULT, protocol=None),
            "various peers to a/b (a protocol without ports)",
        ),
        (egress("a/b", RecordedEnd(domain_name="x.example"), 443, DENY), "a/b to x.example 443/TCP denied"),
        (egress("a/b", RecordedEnd(), 0, DENY, dialled="*"), "a/b to various addresses and ports denied"),
        (egress("a/b", RecordedEnd(), 0, DENY, dialled="*:22"), "a/b to various addresses 22/TCP denied"),
        (egress("a/b", RecordedEnd(), 0, DENY, dialled="c/svc/d:0"), "a/b to c/svc/d (various TCP ports) denied"),
    ],
)
def test_other_ends_and_ports_are_put_into_words(flow, start):
    [message] = denials([flow])
    assert message.startswith(start)


def test_a_flow_that_stays_open_is_no_denial():
    assert not denials([ingress("a/b", "a/c", 53, DENY, outcome="open")])
    assert denials([ingress("a/b", "a/c", 53, DENY, outcome="cut")])


async def test_a_scan_uses_up_only_its_own_namespaces_events(autojump_clock, server):
    victims = [f"shop/v{number}" for number in range(40)]
    server.add_pods("b", *victims)
    async with server.issuer():
        for port in range(1, 13):
            server.report("b", *(ingress("lab/probe", victim, port, DENY) for victim in victims))
            await trio.sleep(10)
        server.report("b", ingress("pay/api", "shop/db", 5432, DENY))
        await trio.sleep(15)
    senders = [message.split()[0] for message in server.events("shop")]
    assert SOURCE_BURST < senders.count("lab/probe") <= SOURCE_BURST + 135 / SOURCE_INTERVAL
    assert senders.count("pay/api") == 1


async def test_the_cluster_has_a_limit_too(autojump_clock, server):
    clients = [f"n{number}/client" for number in range(200)]
    server.add_pods("a", *clients)
    server.report("b", *(ingress(client, "shop/db", 1, DENY) for client in clients))
    async with server.issuer():
        await trio.sleep(30)
    assert 2 * SOURCE_BURST < len(server.events("shop")) <= 30 / CLUSTER_INTERVAL


async def test_made_up_namespaces_get_no_queues_of_their_own(autojump_clock, server):
    server.report("b", *(ingress(f"made-up-{number}/client", "shop/db", 1, DENY) for number in range(200)))
    async with server.issuer():
        await server.settle()
        server.report("b", ingress("lab/probe", "pay/api", 1, DENY))
        await server.settle()
        assert len(server.events("pay")) == 1
        await trio.sleep(600)
    assert len(server.events("shop")) == MAX_WAITING


async def test_events_can_be_turned_off(autojump_clock, server):
    server.report("b", ingress("shop/web", "shop/db", 5432, DENY))
    async with server.issuer(events=False):
        await server.settle()
    assert (server.count("shop/db"), server.events("shop")) == (1, {})
