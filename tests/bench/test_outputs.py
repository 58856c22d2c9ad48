"""The files are what the tools really printed. Every one of those runs ended with status 0."""

from pathlib import Path

import pytest

from bench.errors import BenchError
from bench.nginx import Counters, parse_status
from bench.outputs import RoundTrips, Transfer, read_iperf, read_sockperf, read_wrk


def printed(name):
    return (Path(__file__).parent / "outputs" / name).read_text()


def test_iperf_counts_what_was_received_and_not_what_was_sent():
    assert read_iperf(printed("iperf3.json")) == Transfer(1_088_255_080, 1.007288)


def test_sockperf_gives_whole_round_trips():
    assert read_sockperf(printed("sockperf.txt")) == RoundTrips(p50=95.909, p99=135.751)


def test_wrk_gives_its_answers():
    assert read_wrk(printed("wrk.txt")) == 38_579


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (read_iperf, "iperf3-refused.json"),
        (read_sockperf, "sockperf-refused.txt"),
        (read_sockperf, "sockperf-one-way.txt"),
        (read_wrk, "wrk-bad-status.txt"),
        (read_wrk, "wrk-cut.txt"),
    ],
)
def test_a_bad_run_gives_no_figure(read, name):
    with pytest.raises(BenchError):
        read(printed(name))


def test_nginx_counters_are_not_confused_with_each_other_or_with_headers():
    reply = (
        "HTTP/1.1 200 OK\nServer: nginx/1.22.1\nContent-Length: 97\nConnection: close\n\n"
        "Active connections: 65 \nserver accepts handled requests\n 70 69 5000 \nReading: 0 Writing: 1 Waiting: 64 \n"
    )
    assert parse_status(reply) == Counters(open_connections=64, accepted_connections=70, requests=5000)
