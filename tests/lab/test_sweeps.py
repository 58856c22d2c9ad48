"""A node whose open flows take long to decide again, or cannot be listed."""

import pytest

from tests import manifests as m
from tests.lab.other_agents import flag_file, start_patched_agent
from tests.lab.site import CLIENT, SERVER, arrives, eventually, is_cut, talks, two_pods, udp
from watchword.errors import WatchwordError

# Each fault lasts while a file of its name exists. An endless listing gives the same real flows again and again.
# That of the reused address alone always ends, since a pass waits for it.
FAULTS = """
import errno, ipaddress, pathlib
from kernel.conntrack import Conntrack

folder = pathlib.Path({folder!r})

def entries(conntrack, ends=None, listing=Conntrack.entries):
    if (folder / "unlistable").exists():
        raise OSError(errno.ENOBUFS, "the flows cannot be listed")
    flows = list(listing(conntrack, ends))
    while flows and ends != {{ipaddress.ip_address({reused!r})}} and (folder / "endless").exists():
        (folder / "begun").touch()
        yield from flows
    yield from flows

Conntrack.entries = entries
"""
OTHER, REUSED = "shop/other", "10.244.1.50"


def deny(client):
    rules = [m.ingress("Deny", m.account(client))]
    return m.identity_policy(f"{client}-denied", subject={"serviceAccounts": ["server"]}, ingress=rules)


def start(site, mesh, folder):
    """Returns the cluster's objects."""
    objects = *two_pods(mesh), m.pod(OTHER, "node-a")
    site.apply(*objects)
    start_patched_agent(site, "node-b", FAULTS.format(folder=str(folder), reused=REUSED))
    return objects


@pytest.mark.parametrize("mesh", [None, "audit"])
def test_a_deny_does_not_wait_for_the_sweep_of_an_earlier_change(site, tmp_path, mesh):
    objects = start(site, mesh, tmp_path)
    doomed, bystander = site.connect(), site.connect(OTHER)
    with site.agent_kept_ignorant("node-b") as tell:
        with flag_file(tmp_path / "endless"):
            site.apply(*objects, deny("shop/nobody"))
            tell()
            eventually((tmp_path / "begun").exists)
            assert not site.is_refused(port=8081)
            site.apply(*objects, deny("shop/nobody"), deny(CLIENT))
            tell()
            eventually(lambda: site.is_refused(port=8081))
            eventually(lambda: site.logs("connection", outcome="cut"))
            assert all(map(is_cut, doomed))
        assert talks(*bystander)


def test_a_flow_that_a_sweep_has_passed_is_cut_by_the_next(site, tmp_path):
    objects = start(site, None, tmp_path)
    with site.agent_kept_ignorant("node-b") as tell:
        earlier = site.connect(OTHER)
        with flag_file(tmp_path / "endless"):
            site.apply(*objects, deny("shop/nobody"))
            tell()
            eventually((tmp_path / "begun").exists)
            unlisted = site.connect()
            site.apply(*objects, deny(CLIENT))
            tell()
            eventually(lambda: site.is_refused(port=8081))
            assert talks(*unlisted)
        eventually(lambda: site.logs("connection", outcome="cut"))
        assert all(map(is_cut, unlisted))
        assert talks(*earlier)


@pytest.mark.parametrize("at_once", [True, False], ids=["in one change", "in two"])
def test_a_late_sweep_spares_the_next_pod_at_an_address(site, tmp_path, at_once):
    def announce(*more):
        """Each change has a new policy, so that it is left to a sweep. The refusal shows that the agent has it."""
        port = next(ports)
        rules = [m.ingress("Deny", m.ANYONE, ports=[{"port": port}])]
        site.apply(*objects, *more, m.identity_policy("shop/marker", ingress=rules))
        tell()
        eventually(lambda: site.is_refused(port=port))

    objects, ports = start(site, None, tmp_path), iter(range(9000, 9004))
    job, heir = (m.pod(name, "node-a", REUSED) for name in ("shop/job", "shop/heir"))
    site.apply(*objects, job)
    _, left_open = site.connect("shop/job")
    with site.agent_kept_ignorant("node-b") as tell, flag_file(tmp_path / "endless"):
        announce(job)
        eventually((tmp_path / "begun").exists)
        if not at_once:
            announce()
        announce(heir)
        announce(heir)  # so the pass before this one has ended
        assert is_cut(left_open)
        own = site.connect("shop/heir")
    site.status("node-b")  # which waits for the sweeps
    assert talks(*own)


def test_each_of_many_like_flows_is_cut_and_those_that_differ_are_spared(site):
    def denial(mode):
        rules = [m.ingress("Deny", m.account(CLIENT), ports=[{"protocol": "UDP", "port": 53}])]
        return m.identity_policy("shop/no", subject={"serviceAccounts": ["server"]}, ingress=rules, mode=mode)

    def reaches(sender, port):
        return arrives(servers[port], sender, (str(site.address(SERVER)), port))

    def logged(outcome):
        return {line["source"]["port"] for line in site.logs("connection", outcome=outcome, protocol="UDP")}

    objects = *two_pods(None), m.pod(OTHER, "node-a")
    site.apply(*objects)
    servers = {port: udp(site, SERVER, port) for port in (53, 54)}
    denied = [(udp(site, CLIENT), 53) for _ in range(3)]
    spared = [(udp(site, source), port) for source, port in ((CLIENT, 54), (OTHER, 53)) for _ in range(300)]
    for sender, port in denied + spared:
        sender.sendto(b"question", (str(site.address(SERVER)), port))
        servers[port].sendto(b"answer", servers[port].recvfrom(100)[1])
        assert sender.recv(100) == b"answer"
    ports = {sender.getsockname()[1] for sender, _ in denied}

    site.apply(*objects, denial("Audit"))
    eventually(lambda: logged("open") == ports)
    site.apply(*objects, denial("Enforce"))
    assert not any(reaches(*flow) for flow in denied)
    assert all(reaches(*flow) for flow in spared)
    assert logged("cut") == ports


def test_a_sweep_that_fails_is_reported_and_done_again_with_no_further_event(site, tmp_path):
    objects = start(site, None, tmp_path)
    doomed, bystander = site.connect(), site.connect(OTHER)
    site.expect_error("not ready", reason="the flows cannot be listed")
    with flag_file(tmp_path / "unlistable"):
        with site.agent_kept_ignorant("node-b") as tell:
            site.apply(*objects, deny(CLIENT))
            tell()
            eventually(lambda: site.logs("not ready", node="node-b"))
        with pytest.raises(WatchwordError, match="the flows cannot be listed"):
            site.status("node-b")
        assert site.is_refused(port=8081)
        assert talks(*doomed)
        times_ready = len(site.logs("ready", node="node-b"))
    eventually(lambda: len(site.logs("ready", node="node-b")) > times_ready)
    assert all(map(is_cut, doomed))
    assert talks(*bystander)
