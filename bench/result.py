"""The record of a run, as build/bench.json holds it."""

import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

from msgspec import Struct

from bench.figures import Samples
from bench.ratios import Ratio
from bench.verdicts import Verdict


class Machine(Struct, frozen=True):
    processor: str
    cores: int
    kernel: str
    load_average: float  # of the minute before the run


class Result(Struct):
    machine: Machine
    versions: dict[str, str]
    rounds: int
    seconds: int
    idle_connections: int
    contenders: dict[str, dict[str, str]] = {}
    samples: Samples = {}
    ratios: dict[str, float] = {}  # Watchword ÷ HAProxy, for the figures that have a target against it
    hbone_ratios: dict[str, float] = {}  # the same figures, for HBONE ÷ HAProxy
    paired_ratios: dict[str, dict[str, dict[str, Ratio]]] = {}  # by contender, rival and figure
    ztunnel_targets: dict[str, Verdict] = {}  # by the title of the row
    disruption: dict[str, float] | None = None
    dns: dict[str, dict[str, float]] | None = None  # by where the policy is enforced
    repository: dict[str, dict[int, float]] | None = None
    scale: dict[str, Any] | None = None
    pod_tables: dict[str, Any] | None = None
    flow_record: dict[str, Any] | None = None


def this_machine() -> Machine:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = model[1] if model else platform.machine()
    return Machine(processor, len(os.sched_getaffinity(0)), platform.release(), os.getloadavg()[0])


def own_versions() -> dict[str, str]:
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=Path(__file__).parent, text=True, capture_output=True
    )
    return {"watchword": commit.stdout.strip() or "unknown", "python": platform.python_version()}
