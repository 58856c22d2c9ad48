"""What a node's pod tables make of events. The kernel is left out: tests/lab shows what the tables do."""

import os
import threading
import time
from contextlib import ExitStack, closing
from ipaddress import ip_address
from unittest.mock import AsyncMock, Mock

import pytest
import trio
import trio.testing

from kernel import nftables
from kernel.netns import OwnNamespace
from policy.addresses import AddressSet
from policy.events import Change
from policy.frontend_decision import Dialled
from policy.nftables.node_facts import NodeFacts
from policy.nftables.pod_layout import PodConnection
from policy.nftables.set_membership import ElementChanges
from policy.ports import Protocol
from proxy.node_context import NodeContext
from proxy.pod_tables import element_writes, node, reviewer, table
from proxy.pod_tables.node import PodTableMode, PodTables
from proxy.sandbox import Sandbox
from tests import manifests as m
from tests.lab.federation.partner import Partner
from watchword.analysis.placement import manifest_of

OWN = ip_address("10.244.1.5"), ip_address("fd00:1::5")
READY, UNREADY, UNOWNED = "10.244.2.5", "10.244.2.6", "10.244.2.99"
FRONTEND = Dialled(ip_address("10.96.0.50"), Protocol.TCP, 80)
SHOP = [
    m.node("here", ["172.18.0.2"], ["10.244.0.0/16", "fd00:1::/64"]),
    m.pod("shop/client", "here", *map(str, OWN)),
    m.pod("shop/ready", "there", READY, app="db"),
    m.pod("shop/unready", "there", UNREADY, app="db"),
    m.service("shop/db", None, [{"port": 80}], clusterIP="10.96.0.50"),
]
ONLY_DB = m.network_policy("shop/out", "client", egress=[{"to": [{"podSelector": m.apps("db")}]}])
NEVER_READABLE = os.eventfd(0)
NO_SOCKET = Mock(take=lambda: False, fileno=lambda: NEVER_READABLE)


def endpoints(*addresses):
    document = m.endpoint_slice("shop/db", addresses, 80)
    for endpoint in document["endpoints"]:
        endpoint["conditions"] = dict.fromkeys(("ready", "serving"), endpoint["addresses"] != [UNREADY])
    return document


class Node:
    """One pod with a table. Its reviews find no flows, and are recorded with their vacated addresses."""

    def __init__(self, namespace):
        self.namespace, self.reviews = namespace, []
        self.context = NodeContext(m.cluster_of(*SHOP), "here", observing=False, is_stale=lambda: False)
        self.tables = PodTables(self.context, PodTableMode.ON, on_damage=lambda: None)

    @property
    def table(self):
        return self.tables.tables()[0]

    async def update(self, *documents, also=None):
        cluster = self.context.cluster
        change = cluster.apply_all(manifest_of(each).object for each in documents)
        change.add(also or Change())
        await self.tables.select([Sandbox(self.namespace, OWN, cluster.endpoint(OWN[0]).pod)])
        facts = NodeFacts("here", (), frozenset(OWN), cluster.pod_networks, federated=cluster.federation.networks)
        await self.tables.update(facts, AddressSet(), change)
        await self.tables.end_inherited_flows(change)

    async def is_reviewed_after(self, *documents):
        self.reviews.clear()
        await self.update(*documents)
        await self.tables.wait_for_reviews()
        return bool(self.reviews)

    async def review_flows(self, context, sandbox, inputs, flows, vacated, **options):
        self.reviews.append(vacated)
        return {}


async def no_flows(context, sandbox):
    return []


@pytest.fixture
async def here(monkeypatch, nursery):
    async def do_nothing(*arguments):
        await trio.lowlevel.checkpoint()

    with closing(OwnNamespace()) as namespace:
        here = Node(namespace)
        monkeypatch.setattr(table, "run_in_namespace", do_nothing)
        monkeypatch.setattr(table, "SharedTableListener", lambda namespace, name, small: NO_SOCKET)
        monkeypatch.setattr(nftables, "ElementWriter", lambda name: NO_SOCKET)
        monkeypatch.setattr(node, "has_table", lambda: False)
        monkeypatch.setattr(node, "answer_packets", do_nothing)
        monkeypatch.setattr(reviewer, "list_flows", no_flows)
        monkeypatch.setattr(reviewer, "review_flows", here.review_flows)
        nursery.start_soon(here.tables.run)
        await trio.testing.wait_all_tasks_blocked()
        yield here


async def test_a_pod_may_reach_federated_addresses_of_both_its_ip_versions(here):
    domain = m.trust_domain("partner.example", Partner().pem, "198.51.100.0/24", "2001:db8::/64")
    near = [{"to": [{"ipBlock": {"cidr": cidr}} for cidr in ("198.51.100.0/28", "2001:db8::/124")]}]
    await here.update(m.namespace("shop", "audit"), domain, m.network_policy("shop/out", "client", egress=near))
    addresses = "198.51.100.7", "2001:db8::7", "198.51.100.99", "2001:db8::99"
    assert [ip_address(each) in here.table.inputs.reachable for each in addresses] == [True, True, False, False]


@pytest.mark.parametrize(
    ("addresses", "pod", "address"),
    [([READY, UNREADY], "shop/unready", UNREADY), ([READY, UNOWNED], "shop/ready", READY)],
    ids=["new flows stay allowed", "new flows stay denied"],
)
async def test_open_flows_by_a_service_are_reviewed_when_their_verdict_alone_changes(here, addresses, pod, address):
    await here.is_reviewed_after(ONLY_DB, endpoints(*addresses))
    assert here.table.compiler.meet([FRONTEND]).count()
    assert not await here.is_reviewed_after(m.pod(pod, "there", address, app="db", version="2"))
    assert await here.is_reviewed_after(m.pod(pod, "there", address, app="other"))
    assert await here.is_reviewed_after(m.pod(pod, "there", address, app="db"))  # so that a cut UDP flow resumes
    assert not await here.is_reviewed_after(m.pod(pod, "there", address, app="db", version="3"))


async def test_a_vacated_address_is_not_forgotten_while_a_table_cannot_be_written(here, monkeypatch):
    async def refuse(namespace, function):
        raise nftables.NftablesError("refused")

    with monkeypatch.context() as patch:
        patch.setattr(table, "run_in_namespace", refuse)
        await here.update(ONLY_DB, also=Change(vacated={ip_address(UNOWNED)}))
        await here.tables.wait_for_reviews()
    assert here.tables.failures
    assert await here.is_reviewed_after()
    assert here.reviews == [{ip_address(UNOWNED)}]


@pytest.fixture
async def slow_reviews(here):
    """Takes every slot for reviews, until the function given is called."""
    slots = here.tables._reviewing.limiter
    borrowers = [object() for _ in range(slots.total_tokens)]
    for borrower in borrowers:
        await slots.acquire_on_behalf_of(borrower)
    return lambda: [slots.release_on_behalf_of(borrower) for borrower in borrowers]


async def test_nobody_waits_for_the_review_of_a_table_that_is_removed(here, slow_reviews, nursery):
    async def wait():
        await here.tables.wait_for_reviews()
        waited.set()

    waited = trio.Event()
    await here.update(ONLY_DB)
    nursery.start_soon(wait)
    await trio.testing.wait_all_tasks_blocked()
    assert not waited.is_set()
    await here.tables.select([])
    with trio.fail_after(15):
        await waited.wait()


async def test_a_late_review_spares_the_next_pod_at_an_address(here, slow_reviews):
    reused, still_vacant = ip_address(UNOWNED), ip_address("10.244.2.98")
    await here.update(ONLY_DB, also=Change(vacated={reused, still_vacant}))
    assert here.reviews == []
    await here.update(m.pod("shop/heir", "there", UNOWNED))
    assert here.reviews == [{reused}]
    slow_reviews()
    await here.tables.wait_for_reviews()
    assert here.reviews == [{reused}, {still_vacant}]


@pytest.mark.parametrize("is_large", [False, True])
async def test_a_table_whose_elements_are_refused_is_written_whole(here, monkeypatch, is_large):
    refusal = nftables.NftablesError("refused")
    await here.is_reviewed_after(ONLY_DB)
    before = here.table.compiler
    assert before.meet([ip_address(READY)]).count()
    if is_large:
        monkeypatch.setattr(nftables, "MAX_CHANGED_ELEMENTS", 0)
        monkeypatch.setattr(table, "run_in_namespace", AsyncMock(side_effect=[refusal, None]))
    else:
        monkeypatch.setattr(element_writes, "_refused", set)
    assert await here.is_reviewed_after(m.pod("shop/ready", "there", READY, app="other"))
    assert here.table.compiler not in (None, before)


async def test_a_connection_that_cannot_be_blocked_is_reported_until_it_is(here, monkeypatch):
    await here.is_reviewed_after(ONLY_DB)
    with monkeypatch.context() as patch:
        patch.setattr(table, "run_in_namespace", AsyncMock(side_effect=nftables.NftablesError("refused")))
        await here.table.block({PodConnection(ip_address(READY), 80, 40_000): Mock()})
        assert here.table.is_damaged()
        await here.update()
        assert list(here.tables.failures.values()) == ["refused"]
    monkeypatch.setattr(reviewer, "ended_among", AsyncMock(return_value=set()))
    await here.update()
    assert not here.tables.failures
    assert any(f"{READY} . 80 . 40000" in each.elements for each in here.table.compiler.layout.listed.values())


async def test_a_table_that_is_in_use_holds_up_no_other_and_gets_its_change_afterwards(here, nursery):
    def compute(compiler):
        computed.append(compiler)
        return ElementChanges()

    await here.is_reviewed_after(ONLY_DB)
    computed, free = [], table.PodTable(Mock, here.table.sandbox, "a second table")
    free.compiler = Mock()
    async with here.table._lock:
        nursery.start_soon(table.PodTable.change_many, {here.table: compute, free: compute})
        await trio.testing.wait_all_tasks_blocked()
        assert computed == [free.compiler]
    await trio.testing.wait_all_tasks_blocked()
    assert computed == [free.compiler, here.table.compiler]


async def test_a_review_that_starts_while_its_table_is_written_is_not_skipped(here, slow_reviews, nursery, monkeypatch):
    async def slow_write(namespace, function):
        await may_end.wait()

    await here.update(ONLY_DB)
    may_end = trio.Event()
    monkeypatch.setattr(table, "run_in_namespace", slow_write)
    nursery.start_soon(here.table.lay_out, here.table.inputs)
    await trio.testing.wait_all_tasks_blocked()
    slow_reviews()
    await trio.testing.wait_all_tasks_blocked()
    may_end.set()
    await here.tables.wait_for_reviews()
    assert here.reviews == [set()]


def test_each_of_many_writes_is_sent_once_and_each_refusal_is_reported(monkeypatch):
    class Writer(int):
        """One in three cannot send, and one in three is refused."""

        def send(self, transaction):
            time.sleep(0)  # lets another thread run, as the system call does
            sent.append(self)
            if self % 3 == 0:
                raise OSError
            if self % 3 == 1:
                os.eventfd_write(self.fileno(), 1)

        def check(self):
            os.eventfd_read(self.fileno())
            raise nftables.NftablesError("refused")

        def fileno(self):
            return answers[self].fileno()

    monkeypatch.setattr(element_writes, "_MAX_THREADS", 4)
    with ExitStack() as stack:
        sent, answers = [], [stack.enter_context(os.fdopen(os.eventfd(0), "rb")) for _ in range(250)]
        refused = element_writes.write_elements([(Writer(number), ElementChanges()) for number in range(250)])
        assert (sorted(sent), refused) == (list(range(250)), {number for number in range(250) if number % 3 != 2})
        assert element_writes._refused(sent) == set()  # every answer has been read


@pytest.mark.skipif(element_writes._MAX_THREADS < 2, reason="needs two cores")
def test_writer_threads_share_no_core():
    def send(transaction):
        if threading.get_ident() not in cores:
            cores[threading.get_ident()] = os.sched_getaffinity(0)
            all_started.wait(15)

    cores, all_started, own = {}, threading.Barrier(element_writes._MAX_THREADS), os.sched_getaffinity(0)
    element_writes.write_elements([(Mock(send=send, fileno=NO_SOCKET.fileno), ElementChanges())] * 250)
    assert sorted(core for share in cores.values() for core in share) == sorted(own)
    assert os.sched_getaffinity(0) == own


@pytest.mark.parametrize(("first_takes", "starts"), [(0.01, [0, 0.01, 0.02, 0.03]), (60, [0, 0.1, 0.11, 0.12])])
async def test_reviews_run_one_at_a_time_but_do_not_wait_long_for_a_slow_one(autojump_clock, first_takes, starts):
    async def review():
        async with slots.taken():
            started.append(trio.current_time())
            await trio.sleep(first_takes if len(started) == 1 else 0.01)

    slots, started = reviewer.ReviewSlots(), []
    async with trio.open_nursery() as nursery:
        for _ in starts:
            nursery.start_soon(review)
    assert started == pytest.approx(starts)
