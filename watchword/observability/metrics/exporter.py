"""Builds the page of metrics when Prometheus asks for it. Nothing here runs between scrapes."""

from collections.abc import Callable

import trio
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from proxy.meter import Meter
from proxy.node import NodeProxy
from watchword.observability.condition import Condition
from watchword.observability.json_log import lines_left_out
from watchword.observability.metrics.families import AgentCollector


class Exporter:
    """Renders the proxy's counters and the agent's condition in Prometheus's text format."""

    def __init__(self, meter: Meter, proxy: NodeProxy, condition: Callable[[], Condition]) -> None:
        self._meter = meter
        self._proxy = proxy
        self._condition = condition
        self._one_thread = trio.CapacityLimiter(1)

    async def page(self) -> bytes:
        if self._proxy.service:
            await self._proxy.service.sync()
        for pod_proxy in list(self._proxy.workloads.values()):
            pod_proxy.tunnels.update_meter()
            await trio.lowlevel.checkpoint()
        self._meter.forget_unused(trio.current_time())
        registry = CollectorRegistry()
        registry.register(AgentCollector(self._meter, self._condition(), lines_left_out()))
        ProcessCollector(registry=registry)
        # Render in a thread: thousands of series would stall the event loop for long enough to delay held SYNs.
        return await trio.to_thread.run_sync(
            generate_latest, registry, abandon_on_cancel=True, limiter=self._one_thread
        )
