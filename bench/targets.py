"""What Watchword aims for, against each rival."""

from typing import NamedTuple

from bench.figures import FIGURES, HBONE, WATCHWORD


class Target(NamedTuple):
    """A bound on a contender's figure divided by the rival's, or on the figure itself."""

    figure: str
    bound: float
    contender: str = WATCHWORD
    is_ratio: bool = True

    def __str__(self) -> str:
        figure = FIGURES[self.figure]
        return f"{'≥' if figure.higher_is_better else '≤'} {self.bound:g}{'' if self.is_ratio else f' {figure.unit}'}"

    def is_met(self, value: float) -> bool:
        return value >= self.bound if FIGURES[self.figure].higher_is_better else value <= self.bound


HAPROXY_TARGETS = {
    target.figure: target
    for target in (
        Target("throughput", 1.3),
        Target("cpu_per_byte", 0.75),
        Target("added_latency", 0.7),
        Target("requests", 1.3),
        Target("connections", 2),
        Target("idle_memory", 0.25),
    )
}

ZTUNNEL_TARGETS = {
    "one bulk stream": Target("throughput", 1.5),
    "requests a second, 64 connections": Target("requests", 1.5),
    "warm connections a second": Target("connections", 1.5),
    "1,000 new connections that stay open, a second": Target("cold_connections", 1.2),
    "from connect to first reply": Target("first_reply", 0.8),
    "added latency at 1,000 requests a second, p50": Target("added_paced_latency", 0.6),
    "CPU at that rate": Target("cpu_per_paced_trip", 0.8),
    "memory for an idle connection": Target("idle_memory", 0.6),
    "the same, with the kernel's": Target("idle_memory_with_kernel", 0.8),
    "over HBONE: one bulk stream": Target("throughput", 1.2, HBONE),
    "over HBONE: requests a second": Target("requests", 1.2, HBONE),
    "a node's base memory, not as a ratio": Target("node_memory", 71, is_ratio=False),
}
