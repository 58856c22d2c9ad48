"""Connections live in the relay process: they outlast the agent, and end with the relay."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from proxy.links.process import socket_prefix, worker_socket
from tests import manifests as m
from tests.lab.other_agents import agents_arguments, start_agent
from tests.lab.site import (
    CLIENT,
    PATIENCE,
    PROGRAMS,
    SERVER,
    SILENCE,
    eventually,
    is_cut,
    leaked,
    state_of,
    talks,
    two_pods,
)
from tests.lab.traffic import kept_busy_and_stalled

WATCHWORD = (sys.executable, "-P", "-m", "watchword")


def test_a_killed_agents_connections_go_on_and_the_next_decides_them_again(site):
    site.apply(*two_pods())
    for node, direction, rule in (("node-a", "egress", m.egress), ("node-b", "ingress", m.ingress)):
        denied, tap = site.connect(port=8081), site.tap()
        with kept_busy_and_stalled(site.connect), ThreadPoolExecutor(1) as thread:
            site.lab.stop_agent(node, signal.SIGKILL)
            assert talks(*denied, b"a secret")

            waiting = site.socket(CLIENT)  # the grant for this port has ended with the agent
            connecting = thread.submit(waiting.connect, (str(site.address(SERVER)), 8080))
            with pytest.raises(TimeoutError):
                connecting.result(SILENCE)
            assert site.works("node-b", port=8082)  # as the kubelet's probes do
            assert site.works("203.0.113.9", port=8082)
            assert site.works(CLIENT, "203.0.113.9")

            deny = m.identity_policy("shop/deny", **{direction: [rule("Deny", m.ANYONE, ports=[{"port": 8081}])]})
            site.apply(*two_pods(), deny)  # which starts the next agent
            assert all(map(is_cut, denied))
            connecting.result()
            assert talks(waiting, site.accept(SERVER, 8080), b"a secret")
        assert not leaked(tap)
        [cut] = site.logs("connection", outcome="cut", node=node)
        assert (cut["source"]["port"], cut["policy"]) == (denied[0].getsockname()[1], "shop/deny")
        eventually(lambda node=node: len(site.relay_pids(node)) == 1)  # the dead agent's relay has exited
        site.apply(*two_pods())


def test_a_draining_pods_connections_outlive_the_agent_and_stay_under_policy(site):
    site.apply(*two_pods())
    kept, denied = site.connect(), site.connect(port=8081)
    site.apply(*two_pods(None))
    tap = site.tap()
    for node in ("node-a", "node-b"):
        site.lab.restart_agent(node, kill=True)
    assert all(talks(*ends, b"a secret") for ends in (kept, denied))
    assert not leaked(tap)
    assert talks(*site.connect(port=8082), b"a secret")
    assert leaked(tap)

    site.apply(*two_pods(None), m.network_policy("shop/in", "server", ingress=[{"ports": [{"port": 8080}]}]))
    assert all(map(is_cut, denied))
    assert talks(*kept)
    for end in kept:
        end.close()
    eventually(lambda: not any(site.status(node).captured for node in ("node-a", "node-b")), 75)


def start_relay(site, node, name, threads):
    directory = site.agent_directory(node)
    command = site.command(
        node, *WATCHWORD, "relay", f"--name={name}", f"--run-dir={directory}", f"--threads={threads}"
    )
    process = site.resources.enter_context(subprocess.Popen(command, env=PROGRAMS))
    site.resources.callback(process.kill)
    eventually(worker_socket(socket_prefix(directory, name), 0).exists)
    return process


def test_a_named_relay_is_adopted_in_place_and_waits_for_its_successor_when_its_pod_is_deleted(site):
    def start_agent_for(name):
        return start_agent(site, "node-b", WATCHWORD[:2], [*arguments, f"--relay-name={name}"])

    site.apply(*two_pods())
    arguments, first = agents_arguments(site, "node-b"), start_relay(site, "node-b", "first", threads=3)
    with kept_busy_and_stalled(site.connect):
        site.lab.stop_agent("node-b", signal.SIGKILL)
        agent = start_agent_for("first")
        agent.kill()
        agent.wait()
        agent = start_agent_for("first")
        eventually(lambda: site.relay_pids("node-b") == {first.pid})
        assert site.works()

        for process in (agent, first):
            process.terminate()
        second = start_relay(site, "node-b", "second", threads=2)
        assert site.works(port=8081)  # both are still at work
        assert first.poll() is None
        start_agent_for("second")
        assert (agent.wait(PATIENCE), first.wait(PATIENCE)) == (0, 0)
        assert site.relay_pids("node-b") == {second.pid}
        assert site.works()
    assert [line["connections"] for line in site.logs("links adopted")] == [2, 2, 2]


def test_a_killed_relay_resets_its_connections_and_is_replaced_and_a_cleanup_resets_them_too(site, tmp_path):
    site.expect_error("relay lost")
    site.apply(*two_pods())
    for node in ("node-a", "node-b"):
        ends, agent, [relay] = site.connect(), site.agent_pid(node), site.relay_pids(node)
        assert talks(*ends)
        os.kill(relay, signal.SIGKILL)
        assert all(map(is_cut, ends))
        tap = site.tap()
        assert talks(*site.connect(), b"a secret")
        assert not leaked(tap)
        assert site.agent_pid(node) == agent

    ends, [relay] = site.connect(), site.relay_pids("node-b")
    site.unready_agents.add("node-b")
    site.lab.stop_agent("node-b", signal.SIGKILL)
    assert talks(*ends)
    folders = (f"--{name}-dir={tmp_path / name}" for name in ("netns", "cni-bin", "cni-conf"))
    site.run("node-b", *WATCHWORD, "cleanup", f"--run-dir={site.agent_directory('node-b')}", *folders)
    assert all(map(is_cut, ends))
    eventually(lambda: state_of(relay) in (None, "Z"))
