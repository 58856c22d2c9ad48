"""The figures as Markdown."""

from collections.abc import Callable

from bench.scale.report import markdown_table
from watchword.kube.api import Json

_SCENARIOS = {"idle": "no reports", "steady": "steady", "news": "all with news", "scan": "a port scan"}
_MIB = 1 << 20
_ROWS: dict[str, Callable[[Json], str]] = {
    "measured for, s": lambda figures: f"{figures['seconds']:.0f}",
    "requests a second: reads + writes": lambda figures: f"{figures['reads']:.1f} + {figures['writes']:.1f}",
    "… of which Events": lambda figures: f"{figures['events']:.1f}",
    "written to etcd, KiB a second": lambda figures: f"{figures['etcd_bytes'] / 1024:.0f}",
    "the API server's CPU, cores": lambda figures: f"{figures['server_cpu']:.2f}",
    "etcd's CPU, cores": lambda figures: f"{figures['etcd_cpu']:.2f}",
    "the issuer's CPU, cores": lambda figures: f"{figures['issuer_cpu']:.2f}",
    "the issuer's memory, MiB": lambda figures: f"{figures['issuer_memory'] / _MIB:.0f}",
    "from the last report to its acknowledgement, s": lambda figures: f"{figures['lag']:.0f}" if figures["lag"] else "",
    "stored afterwards, MiB: records + reports": lambda figures: (
        f"{figures['record_bytes'] / _MIB:.1f} + {figures['report_bytes'] / _MIB:.1f}"
    ),
    "connections left out": lambda figures: f"{figures['left_out']:,}",
}


def table(result: Json) -> str:
    rows = ((title, *(cell(result[name]) for name in _SCENARIOS)) for title, cell in _ROWS.items())
    return markdown_table(["", *_SCENARIOS.values()], rows)
