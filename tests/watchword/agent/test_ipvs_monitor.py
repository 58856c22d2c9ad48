import errno
from ipaddress import ip_address

import pytest
import trio

from kernel import ipvs
from kernel.ipvs import RealServer, parse_real_servers
from tests import manifests as m
from watchword.agent import ipvs_monitor
from watchword.agent.ipvs_monitor import IpvsMonitor, ipvs_issue

LISTING = """IP Virtual Server version 1.2.1 (size=4096)
Prot LocalAddress:Port Scheduler Flags
  -> RemoteAddress:Port Forward Weight ActiveConn InActConn
TCP  0A60000A:0050 rr
  -> 0AF40105:1F90      Masq    1      0          0
TCP  [fd00:0018:0000:0000:0000:0000:0000:0002]:1B59 rr
  -> [fd00:0001:0000:0000:0000:0000:0000:0005]:1B59      Route   1      0          0
"""
POD, NODE = ip_address("10.244.1.5"), ip_address("172.18.0.2")


def test_the_kernels_listing_is_read():
    assert parse_real_servers(LISTING) == {RealServer(POD, True), RealServer(ip_address("fd00:1::5"), False)}


@pytest.mark.parametrize(
    ("server", "tracked", "words"),
    [
        (RealServer(POD, True), True, None),
        (RealServer(POD, True), False, "conntrack"),
        (RealServer(POD, False), True, "not enforced"),
        (RealServer(NODE, False), False, None),
    ],
)
def test_only_an_unusual_way_to_a_pod_is_reported(server, tracked, words):
    cluster = m.cluster_of(m.node("node-a", [str(NODE)], ["10.244.1.0/24"]), m.pod("shop/web", "node-a", str(POD)))
    issue = ipvs_issue(cluster, [server], tracked=tracked)
    assert words in issue.problem if words else issue is None


async def test_a_failure_to_read_is_reported_while_it_lasts_and_hides_no_earlier_finding(monkeypatch):
    refused = PermissionError(errno.EACCES, "Permission denied")
    answers, reported = [refused, set(), {RealServer(POD, False)}, refused, set()], []

    def real_servers():
        reported.append(issue.problem if (issue := monitor.concern()) else None)
        if not answers:
            trio.from_thread.run_sync(scope.cancel)
            return set()
        if isinstance(answer := answers.pop(0), OSError):
            raise answer
        return answer

    monkeypatch.setattr(ipvs, "real_servers", real_servers)
    monkeypatch.setattr(ipvs_monitor, "_MAX_INTERVAL", 0)
    monitor = IpvsMonitor(m.cluster_of(m.pod("shop/web", "node-a", str(POD))))
    with trio.CancelScope() as scope:
        await monitor.run()
    _, unreadable, recovered, found, still_found, cured = reported
    assert "cannot be read" in unreadable
    assert "Permission denied" in unreadable
    assert "direct routing" in found
    assert (recovered, still_found, cured) == (None, found, None)
