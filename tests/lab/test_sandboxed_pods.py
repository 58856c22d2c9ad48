"""Pods whose runtime takes their traffic round their capture, as Kata and gVisor do."""

import itertools
from contextlib import closing, suppress

import pytest

from kernel.nflog import PacketLog
from policy.nftables.probes import PROBE_GROUP
from tests import manifests as m
from tests.lab.site import CLIENT, SERVER, SILENCE, eventually, is_cut, talks, two_pods
from tests.lab.test_status import cases, report
from tests.lab.wiring import frames_given_to_guest, guest_of, namespace_of, nft, socket_in
from watchword.lab.network import run_ip

FRIEND, STRANGER = "plain/friend", "plain/stranger"
OUTSIDERS = m.namespace("plain"), m.pod(FRIEND, "node-a"), m.pod(STRANGER, "node-a")
CHANGES = itertools.count()
ADMITTED = m.identity_policy(
    "shop/server", ingress=[m.ingress("Allow", m.account(CLIENT), m.account(FRIEND), allowPlaintext=True)]
)


def listen_in(site, guest):
    listener = socket_in(site, guest)
    listener.bind(("", 8080))
    listener.listen()
    return listener


def dial_from(site, guest, source_port, destination=SERVER):
    client = socket_in(site, guest)
    client.settimeout(SILENCE)
    client.bind(("", source_port))
    client.connect((str(site.address(destination)), 8080))
    return client


def wait_until_found_out(site, pods):
    """`status` names such a pod a moment before the table stops it. A later change is enforced only after that."""
    eventually(lambda: len(cases(site, "could not be enrolled")) == pods)
    site.apply(*two_pods("enforce"), *OUTSIDERS, ADMITTED, m.namespace(f"change-{next(CHANGES)}"))
    return cases(site, "could not be enrolled")


def test_a_pod_whose_capture_is_not_proven_has_no_tcp_with_enrolled_pods(site):
    site.expect_error("capture not proven", pod=SERVER, reason="sandboxed runtime")
    site.expect_error("capture not proven", pod=CLIENT, reason="sandboxed runtime")
    site.apply(*two_pods("enforce"), *OUTSIDERS, ADMITTED)
    assert site.works()
    server_guest, client_guest = guest_of(site, SERVER), guest_of(site, CLIENT)
    listen_in(site, server_guest)

    with frames_given_to_guest(site, SERVER):
        [case] = wait_until_found_out(site, 1)
        assert case.startswith(f"node-b: {SERVER}: its traffic goes round its capture rules")
        assert site.dial(FRIEND, SERVER, 8080) == "connected"
        assert site.dial(STRANGER, SERVER, 8080) == "refused"
        with frames_given_to_guest(site, CLIENT):
            wait_until_found_out(site, 2)
            site.listen(FRIEND, 8080)
            dial_from(site, client_guest, 40001, FRIEND)
            with pytest.raises(TimeoutError):
                dial_from(site, client_guest, 40005)
            site.lab.restart_agent("node-b")
            with pytest.raises(TimeoutError):
                dial_from(site, client_guest, 40007)

    eventually(lambda: report(site)["healthy"])
    assert site.works()
    with frames_given_to_guest(site, CLIENT):
        wait_until_found_out(site, 1)
        with pytest.raises(TimeoutError):  # from an odd port, the server's proxy would take it for a tunnel
            dial_from(site, client_guest, 40003)


def test_plaintext_from_before_a_pod_was_found_out_is_cut(site):
    site.unready_agents.add("node-a")
    site.expect_error("capture not proven", pod=SERVER, reason="sandboxed runtime")
    site.apply(*two_pods())
    listener, client_guest = listen_in(site, guest_of(site, SERVER)), guest_of(site, CLIENT)
    for node in ("node-a", "node-b"):
        site.lab.stop_agent(node)
    with frames_given_to_guest(site, SERVER), frames_given_to_guest(site, CLIENT):
        client = dial_from(site, client_guest, 40000)
        assert talks(client, site.resources.enter_context(listener.accept()[0]))
        site.lab.start_agent("node-b")
        eventually(lambda: site.logs("connection cut", node="node-b", mtls=False))
        client.sendall(b"more")
        assert is_cut(client)


@pytest.mark.parametrize(
    "commands",
    [
        pytest.param(["address delete {address}/32 dev eth0"], id="the address moves to gVisor's own stack"),
        pytest.param(["link add vm up type bridge", "link set eth0 master vm"], id="the link is bridged to a machine"),
    ],
)
def test_a_pod_whose_link_no_longer_leads_to_its_own_stack_alone_is_not_proven(site, commands):
    site.expect_error("capture not proven", pod=SERVER, reason="has left its link")
    site.apply(*two_pods())
    assert report(site)["healthy"]
    run_ip(namespace_of(site, SERVER), [each.format(address=site.address(SERVER)) for each in commands])
    [case] = eventually(lambda: cases(site, "could not be enrolled"))
    assert f"its address {site.address(SERVER)} has left its link" in case


def test_a_pods_firewall_does_not_fail_the_proof_and_a_proof_that_cannot_run_does(site):
    site.expect_error("capture not proven", pod=SERVER, reason="cannot be tested")
    site.apply(*two_pods(None))
    pod = namespace_of(site, SERVER)
    nft(pod, "table ip own { chain raw { type filter hook prerouting priority -300; meta l4proto udp drop; }; }")
    site.apply(*two_pods())
    assert site.works()
    assert report(site)["healthy"]

    def take_the_log_group():
        with suppress(OSError), pod.entered():
            return PacketLog.open(PROBE_GROUP, 0, 4096)

    with closing(eventually(take_the_log_group)):
        [case] = eventually(lambda: cases(site, "could not be enrolled"))
        assert "its capture cannot be tested" in case
    eventually(lambda: report(site)["healthy"])


def test_pods_of_a_listed_runtime_class_are_policed_by_address_under_the_default_deny(new_site):
    site = new_site(arguments=("--unenrolled-runtime-class=kata",))
    *others, server = two_pods("enforce")
    server["spec"]["runtimeClassName"] = "kata"
    site.apply(*others, server)
    listener = listen_in(site, guest_of(site, SERVER))
    with frames_given_to_guest(site, SERVER):
        assert site.dial(CLIENT, SERVER, 8080) == "refused"
        site.apply(*others, server, m.identity_policy("shop/server", ingress=[m.ingress("Allow", m.account(CLIENT))]))
        client = site.socket(CLIENT)
        client.connect((str(site.address(SERVER)), 8080))
        assert talks(client, site.resources.enter_context(listener.accept()[0]))
        assert cases(site, "because of their RuntimeClass") == [f"node-b: {SERVER}: kata"]
        assert report(site)["healthy"]
