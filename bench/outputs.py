"""Reading what the load tools print. Each can report a failure and still exit with status 0."""

import json
import re
from typing import NamedTuple

from bench.errors import BenchError


class Transfer(NamedTuple):
    received_bytes: int
    seconds: float


class RoundTrips(NamedTuple):
    """In microseconds."""

    p50: float
    p99: float


def read_iperf(output: str) -> Transfer:
    """By the receiver's count, since the sender's includes what still sits in buffers."""
    report = json.loads(output)
    if "error" in report:
        raise BenchError(f"iperf3 failed: {report['error']}")
    received = report["end"]["sum_received"]
    if not received["bytes"]:
        raise BenchError("iperf3's server received nothing")
    return Transfer(received["bytes"], received["seconds"])


def read_sockperf(output: str) -> RoundTrips:
    # Unless it speaks of round trips, its figures are half of one.
    signs = ("Summary: Round trip is", "dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0")
    if "ERROR" in output or not all(sign in output for sign in signs):
        raise BenchError(f"sockperf failed:\n{output}")
    percentiles = dict(re.findall(r"percentile ([\d.]+) = *([\d.]+)", output))
    return RoundTrips(float(percentiles["50.000"]), float(percentiles["99.000"]))


def read_wrk(output: str) -> int:
    """How many requests were answered."""
    answered = re.search(r"^ *([1-9]\d*) requests in", output, re.MULTILINE)
    if not answered or "Socket errors" in output or "Non-2xx" in output:
        raise BenchError(f"wrk failed:\n{output}")
    return int(answered[1])
