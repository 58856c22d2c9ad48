"""Reporting the ways of using IPVS that the node table cannot police. policy/nftables/ipvs.py handles the usual one."""

from collections.abc import Collection
from typing import NoReturn

import trio

from kernel import ipvs
from policy.cluster import Cluster
from watchword.observability.condition import HealthIssue

# The list of a large cluster's Services is long, so the pause after each look is many times as long as the look.
_MIN_INTERVAL, _PAUSE_FACTOR = 2.0, 200
_MAX_INTERVAL = 60.0


class IpvsMonitor:
    """Keeps looking at the node's virtual services, since they may appear or change at any time."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._issue: HealthIssue | None = None  # from the last look that succeeded
        self._unreadable: HealthIssue | None = None

    def concern(self) -> HealthIssue | None:
        return self._issue or self._unreadable

    async def run(self) -> NoReturn:
        while True:
            began = trio.current_time()
            try:
                servers = await trio.to_thread.run_sync(ipvs.real_servers)
                self._issue = ipvs_issue(self._cluster, servers, tracked=ipvs.keeps_conntrack())
                self._unreadable = None
            except OSError as error:
                self._unreadable = HealthIssue(
                    f"IPVS's state cannot be read, so a Service that escapes policy would go unreported: {error}",
                    "let the agent read /proc/net/ip_vs and /proc/sys/net/ipv4/vs/conntrack, and check that it has"
                    " file descriptors to spare",
                )
            pause = (trio.current_time() - began) * _PAUSE_FACTOR
            await trio.sleep(min(max(pause, _MIN_INTERVAL), _MAX_INTERVAL))


def ipvs_issue(cluster: Cluster, servers: Collection[ipvs.RealServer], *, tracked: bool) -> HealthIssue | None:
    """What is wrong with how IPVS reaches pods. Its other users, such as a balancer of API servers, do not count."""
    suspects = (server for server in servers if not (tracked and server.by_nat))
    pods = [server for server in suspects if cluster.endpoint(server.address).pod]
    if any(not server.by_nat for server in pods):
        return HealthIssue(
            "IPVS reaches pods by direct routing or a tunnel, so policy is not enforced on those Services",
            "turn direct server return off for them, so that IPVS uses NAT",
        )
    if pods:
        return HealthIssue(
            "IPVS keeps its flows from conntrack, so the node table drops or misjudges the replies of Services",
            "set the sysctl net.ipv4.vs.conntrack to 1, as kube-proxy does",
        )
    return None
