"""Which events make which transactions. The kernel is left out: tests/lab shows what the transactions do."""

import threading
from contextlib import contextmanager
from datetime import timedelta
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
import trio
import trio.lowlevel
import trio.testing

from identity.authority import CertificateAuthority
from identity.keyring import Keyring
from identity.signer import EmbeddedSigner
from kernel import nftables
from kernel.conntrack import Conntrack
from policy.cluster import Cluster
from policy.events import Change, Deleted
from proxy.fairness import NodeBudget, Quotas
from proxy.links.service import RelayService
from proxy.node import NodeProxy
from proxy.node_context import NodeContext
from proxy.relay.python.relay import PythonRelay
from proxy.unproxied import precheck
from proxy.unproxied.cut import FlowCutter
from tests import manifests as m
from watchword.agent import gc_tuning, sweeper
from watchword.agent.attachments import Attachments
from watchword.agent.lag import EnforcementLag
from watchword.agent.ownership import NodeOwnership
from watchword.agent.reconciler import Reconciler
from watchword.analysis.placement import manifest_of
from watchword.fleet.quarantine import Account, policies_for


class Node:
    def __init__(self, folder):
        context = NodeContext(Cluster(), "here", observing=False, is_stale=lambda: False)
        keyring = Keyring(EmbeddedSigner(CertificateAuthority.generate("cluster.local")))
        self.proxy = NodeProxy(context, keyring, PythonRelay(), NodeBudget(Quotas()))
        self.reconciler = Reconciler(context, self.proxy, Attachments(folder / "attachments"), None)
        self.scripts, self.swept, self.cut = [], set(), []
        self.may_list = threading.Event()
        self.may_list.set()

    def list_flows(self, addresses):
        self.may_list.wait(15)
        self.swept.update(addresses or ())
        yield from ()

    def cut_listed(self, change, listed):
        self.swept.update(change.addresses)
        self.cut += listed

    @contextmanager
    def sweeps_held(self):
        self.may_list.clear()
        try:
            yield
        finally:
            self.may_list.set()

    async def transactions(self, *documents):
        """Each comes as an event of its own, as from a watch."""
        self.scripts.clear()
        for document in documents:
            self.reconciler.submit([manifest_of(document).object])
        await self.reconciler.wait_for_pass()
        if self.may_list.is_set():
            await self.reconciler.wait_for_sweeps()
        assert self.reconciler.fault is None
        return self.scripts.copy()


@pytest.fixture
async def node(tmp_path, monkeypatch, nursery):
    def change_elements(writer, removed, added):
        if any([*removed.values(), *added.values()]):
            nftables.run(repr([removed, added]))

    node = Node(tmp_path)
    monkeypatch.setattr(nftables.ElementWriter, "change", change_elements)
    monkeypatch.setattr(nftables, "run", node.scripts.append)
    monkeypatch.setattr(nftables, "fill", lambda table, sets: node.scripts.append(repr(sets)))
    monkeypatch.setattr(nftables, "declarations", lambda *kinds: [])
    monkeypatch.setattr(FlowCutter, "cut_denied_flows", lambda _, sandboxes, *flows: node.cut_listed(*flows))
    monkeypatch.setattr(Conntrack, "entries", lambda _, addresses: node.list_flows(addresses))
    monkeypatch.setattr(precheck, "list_flows", lambda addresses, conntrack: [])
    monkeypatch.setattr(gc_tuning, "settle", lambda: None)
    await nursery.start(node.proxy.run)
    node.reconciler.take_charge()
    nursery.start_soon(node.reconciler.run)
    await node.transactions(
        m.node("there", ["172.18.0.3"], ["10.244.2.0/24"]),
        m.node("here", ["172.18.0.2"], ["10.244.1.0/24"]),
        m.pod("a/db", "here", "10.244.1.5"),
        m.pod("b/web", "there", "10.244.2.5"),
        m.identity_policy("a/p", isolate=["Ingress"], ingress=[m.ingress("Allow", m.account("b/web"))]),
    )
    return node


async def test_a_burst_is_one_transaction(node):
    pods = [m.pod(f"b/new{number}", "there", f"10.244.2.{number}") for number in range(10, 113)]
    [script] = await node.transactions(*pods[:100])
    assert script.count("10.244.2.") == 100
    for pod in pods[100:]:
        assert len(await node.transactions(pod)) == 1


async def test_relabelling_writes_nothing_until_a_selector_reads_the_label(node):
    def relabelled(app):
        return m.pod("b/web", "there", "10.244.2.5", app=app), m.pod("a/db", "here", "10.244.1.5", app=app)

    for pod in relabelled("one"):
        assert await node.transactions(pod) == []
    await node.transactions(m.network_policy("a/p", "two", egress=[{"to": [{"podSelector": {}}]}]))
    assert await node.transactions(*relabelled("two")) != []


@pytest.mark.parametrize(
    "event",
    [m.node("new", ["172.18.0.4"], ["10.9.9.0/24"]), m.pod("b/stray", "there", "10.9.9.0")],
    ids=["node", "pod"],
)
async def test_a_new_pod_network_is_in_the_rules_after_the_very_next_pass(node, event):
    [script] = await node.transactions(event)
    assert any(line.startswith("add rule") and "10.9.9.0" in line for line in script.splitlines())


@pytest.mark.parametrize("ending", ["no flows", "flows", "too many flows", "enforce"])
async def test_the_precheck_holds_up_no_event_and_loses_no_sweep(node, monkeypatch, ending):
    def slow_precheck(addresses, conntrack):
        answer.wait(15)
        checked.update(addresses)
        return {"flows": ["an entry"], "too many flows": None}.get(ending, [])

    answer, checked, addresses = threading.Event(), set(), {ip_address("10.244.2.77"), ip_address("10.244.2.78")}
    monkeypatch.setattr(precheck, "list_flows", slow_precheck)
    for number, address in enumerate(addresses):
        assert await node.transactions(m.pod(f"b/new{number}", "there", str(address)))
    assert node.swept.isdisjoint(addresses)
    if ending == "enforce":
        await node.reconciler.enforce()
        assert node.swept >= addresses
    answer.set()
    with trio.fail_after(15):
        while not (checked if ending == "no flows" else node.swept) >= addresses:  # noqa: ASYNC110
            await trio.sleep(0.01)
    assert node.swept.isdisjoint(addresses) == (ending == "no flows")


@pytest.mark.parametrize("has_event", [False, True])
async def test_the_prechecks_flows_are_cut_at_once_unless_an_event_waits_and_then_by_a_sweep(
    node, monkeypatch, has_event
):
    def cut_slowly(change, listed):
        begun.set()
        may_go_on.wait(15)
        node.cut += listed

    begun, may_go_on = threading.Event(), threading.Event()
    flows, address = list(range(200)), ip_address("10.244.2.77")
    monkeypatch.setattr(node, "cut_listed", cut_slowly)
    monkeypatch.setattr(sweeper, "_MIN_TURN", 0)  # so a turn has time for one flow
    monkeypatch.setattr(precheck, "list_flows", lambda addresses, conntrack: flows if address in addresses else [])
    await node.transactions(m.pod("b/new", "there", str(address)))
    assert await trio.to_thread.run_sync(begun.wait, 15)
    if has_event:
        node.reconciler.submit([manifest_of(m.pod("b/newer", "there", "10.244.2.78")).object])
    may_go_on.set()
    async with node.reconciler.writing:
        await trio.lowlevel.checkpoint()
    await node.reconciler.wait_for_sweeps()
    assert (node.cut, address in node.swept) == ((flows[:1], True) if has_event else (flows, False))


async def test_an_event_that_comes_while_a_pass_cuts_flows_is_not_taken_for_a_burst(node, monkeypatch):
    def submit(number):
        node.reconciler.submit([manifest_of(m.pod(f"b/new{number}", "there", f"10.244.2.{number}")).object])

    monkeypatch.setattr("watchword.agent.reconciler._BURST_PAUSE", 60)
    findings = iter([(Change(), ["an entry"])])
    monkeypatch.setattr(precheck.FlowPrecheck, "take_with_flows", lambda *_, **__: next(findings, (Change(), [])))
    monkeypatch.setattr(node, "cut_listed", lambda change, listed: trio.from_thread.run_sync(submit, 78))
    submit(77)
    with trio.fail_after(5):  # after 10 s a survey would end the pause
        while "10.244.2.78" not in "".join(node.scripts):  # noqa: ASYNC110
            await trio.sleep(0.01)


async def test_a_quarantine_is_confirmed_only_once_the_pod_tables_have_cut_its_flows(node, monkeypatch):
    async def wait_for_reviews():
        confirmed_meanwhile.append(node.reconciler.progress.quarantines)

    confirmed_meanwhile, account = [], Account("b", "web")
    monkeypatch.setattr(node.reconciler.pod_tables, "wait_for_reviews", wait_for_reviews)
    await node.transactions(*policies_for(account, "since now"))
    assert node.reconciler.progress.quarantines == dict.fromkeys(account.policy_names, "since now")
    await node.transactions(m.network_policy("a/other"))  # no other change waits for them
    assert confirmed_meanwhile == [{}]


async def test_a_change_counts_as_enforced_only_once_it_is_swept(node):
    progress, account = node.reconciler.progress, Account("a", "db")
    with node.sweeps_held():
        assert await node.transactions(*policies_for(account, "since now"))
        assert await node.transactions(m.pod("b/new", "there", "10.244.2.77"))
        assert progress.quarantines == {}
        assert progress.backlog > 0
    await node.reconciler.enforce()
    assert progress.quarantines == dict.fromkeys(account.policy_names, "since now")
    assert progress.backlog == 0


async def test_a_quarantine_that_is_lifted_during_its_sweep_is_never_confirmed(node, monkeypatch):
    async def wait_for_reviews():
        confirmed_meanwhile.append(node.reconciler.progress.quarantines)

    confirmed_meanwhile, policies = [], policies_for(Account("a", "db"), "since now")
    monkeypatch.setattr(node.reconciler.pod_tables, "wait_for_reviews", wait_for_reviews)
    with node.sweeps_held():
        await node.transactions(*policies)
        node.reconciler.submit(Deleted(manifest_of(policy).object.ref) for policy in policies)
        await node.reconciler.wait_for_pass()
    await node.reconciler.enforce()
    assert confirmed_meanwhile[:2] == [{}, {}]


def test_a_quarantine_that_is_lifted_and_put_back_waits_for_its_own_sweep():
    progress, account = EnforcementLag(), Account("a", "db")
    policies = [manifest_of(policy).object for policy in policies_for(account, "since now")]
    for sweep, events in enumerate([policies, [Deleted(policy.ref) for policy in policies], policies], start=1):
        progress.note_taken(events)
        progress.note_written(sweep)
    progress.note_swept(1)
    assert progress.quarantines == {}
    progress.note_swept(3)
    assert progress.quarantines == dict.fromkeys(account.policy_names, "since now")


async def test_an_agent_enforces_while_a_hand_over_waits_for_a_sweep(node, nursery):
    async def hand_over():
        async with ownership._handing_over():
            began.set()

    settings = SimpleNamespace(
        run_directory=None, netns_directory=None, drain_timeout=timedelta(), health_directory=None
    )
    ownership, began = NodeOwnership(settings, node.reconciler, node.proxy, None, [], lambda: True), trio.Event()
    with node.sweeps_held():
        await node.transactions(m.network_policy("a/other", "db"))
        nursery.start_soon(hand_over)
        await trio.testing.wait_all_tasks_blocked()
        assert await node.transactions(m.pod("b/new", "there", "10.244.2.77"))
        assert not began.is_set()
    with trio.fail_after(15):
        await began.wait()


async def test_an_agent_does_not_stand_aside_while_it_sweeps(node, nursery):
    async def stand_aside():
        await node.reconciler.stand_aside()
        stood_aside.set()

    stood_aside = trio.Event()
    with node.sweeps_held():
        await node.transactions(m.network_policy("a/other", "db"))
        nursery.start_soon(stand_aside)
        await node.reconciler.wait_for_pass()
        await trio.testing.wait_all_tasks_blocked()
        assert not stood_aside.is_set()
    with trio.fail_after(15):
        await stood_aside.wait()


async def test_a_pass_that_fails_is_retried_with_no_further_event(node, monkeypatch):
    def refuse(script):
        monkeypatch.setattr(nftables, "run", node.scripts.append)
        raise nftables.NftablesError("refused")

    monkeypatch.setattr(nftables, "run", refuse)
    node.reconciler.submit([manifest_of(m.pod("b/new", "there", "10.244.2.77")).object])
    await node.reconciler.wait_for_pass()
    assert "refused" in node.reconciler.fault
    with trio.fail_after(15):
        assert "10.244.2.77" in "".join(await node.transactions())


async def test_a_change_does_not_count_as_enforced_while_the_relay_is_out_of_reach(node):
    assert node.reconciler.progress.backlog == 0
    node.proxy.service = RelayService()  # which is not connected
    await node.transactions(m.identity_policy("a/no", ingress=[m.ingress("Deny", m.ANYONE)]))
    assert node.reconciler.progress.backlog > 0
