"""`watchword flows` on files. tests/cluster/operation/test_adoption.py has it on a cluster."""

import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests import manifests as m
from tests.watchword.analysis.flows.logs import lines, log, shop
from watchword.analysis.flows.agents import Bookmark
from watchword.analysis.flows.lines import MAX_LINE_LENGTH

HOSTILE = "x\n\x1b[2J\x9b\u202e[red]"
CLUSTER = shop(m.identity_policy("shop/p", ingress=[m.ingress("Deny", m.ANYONE, ports=[{"port": 22}], name=HOSTILE)]))
LOG = log(
    lines(CLUSTER, "shop/api", "shop/db", 5432),
    lines(CLUSTER, "shop/api", "shop/db", 5432, second=7),
    lines(CLUSTER, "shop/web", "shop/db", 22),
    lines(CLUSTER, "old/batch", "shop/db", 9000),
    lines(CLUSTER, "203.0.113.9", "shop/web", 53, "UDP"),
    lines(CLUSTER, "shop/web", "shop/api", 0, None),
)
STAMP = "2025-03-01T10:00:00.123456789Z"


def read(watchword, *arguments, stdin=LOG):
    result = watchword("flows", "-f", "-", "-o", "json", *arguments, stdin=stdin)
    assert (result.exit_code, result.stderr.count("warning")) == (0, 0)
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_table_sums_up_and_counts_a_connection_once(watchword):
    header, _, *rows = watchword("flows", "-f", "-", stdin=LOG).stdout.splitlines()
    assert header.split() == ["FROM", "TO", "PORT", "MTLS", "SIDE", "VERDICT", "WHY", "COUNT", "LAST", "SEEN"]
    denier = r"IdentityPolicy shop/p, rule x\n\x1b[2J\x9b\u202e[red]"
    assert [re.split(r"  +", row)[:8] for row in rows] == [
        ["203.0.113.9", "shop/sa/web", "53/UDP", "no", "ingress", "would be denied", "default", "1"],
        ["old/sa/batch", "shop/sa/db", "9000/TCP", "no", "ingress", "would be denied", "default", "1"],
        ["shop/sa/api", "shop/sa/db", "5432/TCP", "yes", "ingress", "would be denied", "default", "2"],
        ["shop/sa/web", "shop/sa/api", "no port", "no", "ingress", "would be denied", "default", "1"],
        ["shop/sa/web", "shop/sa/db", "22/TCP", "yes", "ingress", "deny", denier, "1"],
    ]


def test_a_senders_failure_has_a_row_if_the_receiver_does_not_explain_it(watchword):
    sent, received = lines(CLUSTER, "shop/api", "shop/db", 80, closed=True)
    table = watchword("flows", "-f", "-", stdin=log([sent, received, sent | {"outcome": "unreachable"}])).stdout
    assert re.findall(r"(?:in|e)gress +(.*?)  ", table) == ["would be denied (refused)", "allow (unreachable)"]


@pytest.mark.parametrize("output", ["table", "wide", "json"])
def test_a_logs_text_cannot_drive_the_terminal(watchword, output):
    damaged = LOG.splitlines()[0].replace('"TCP"', json.dumps(HOSTILE))
    result = watchword("flows", "-f", "-", "-o", output, stdin=LOG + damaged)
    assert "[red]" in result.stdout
    assert "[red]" in result.stderr
    assert all(line.isprintable() for line in result.output.split("\n"))


@pytest.mark.parametrize(
    ("arguments", "ports"),
    [
        ("-n old", {9000}),
        ("--from shop", {5432, 22, 0}),
        ("--from shop/w* --to shop/sa/db", {22}),
        ("--from spiffe://cluster.local/ns/old/sa/batch --from 203.0.113.0/24", {9000, 53}),
        ("--to 10.244.1.11", {0}),
        ("--port 22 --port 53", {22, 53}),
        ("--protocol udp", {53}),
        ("--verdict deny", {22}),
        ("--audit --node node-b", {5432, 9000}),
        ("--plaintext", {9000}),
        ("--since 1h", set()),
        ("--since 0s", set()),
    ],
)
def test_filters(watchword, arguments, ports):
    assert {line["destination"]["port"] for line in read(watchword, *arguments.split())} == ports


@pytest.mark.parametrize(
    "wrap",
    [
        lambda line: f"[pod/watchword-agent-x7k2p/agent] {line}\n",
        lambda line: f"[pod/watchword-agent-x7k2p/agent] {STAMP} {line}\n",
        lambda line: f"{STAMP} stdout P {line[:99]}\n{STAMP} stdout F {line[99:]}\n",
        lambda line: json.dumps({"log": f"{line}\n", "stream": "stdout", "time": STAMP}) + "\n",
        lambda line: f"\ufeff{line}\r\n\r\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_log_reads_the_same_in_any_wrapping(watchword, wrap, encoding):
    plain = read(watchword)
    assert len(plain) == LOG.count("\n")
    assert read(watchword, stdin="".join(map(wrap, LOG.splitlines())).encode(encoding)) == plain


def test_its_json_is_a_log_that_it_reads(watchword):
    assert read(watchword, stdin=log(read(watchword))) == read(watchword)


def test_a_damaged_line_is_reported_and_skipped(watchword):
    good = LOG.splitlines()[0]
    damaged = [
        good[:80],
        "[]",
        "{}",
        '{"event": "x", "deep": ' + "[" * 30_000,
        good + " " * MAX_LINE_LENGTH,
        good.replace("5432", "70000"),
        good.replace("10.244.1.11", "fe80::1%x"),
        good.replace("/sa/api", "/sa/A"),
        good.replace("shop/api", "other/api"),
        good.replace("00Z", "00"),
        good.replace('"TCP"', '"\\ud800"'),
    ]
    Path("log").write_bytes("\n".join([good, *damaged, '{"event": "ready"}', ""]).encode() + b"\xff\n" + good.encode())
    result = watchword("flows", "-f", "log", "-o", "json")
    assert (result.exit_code, result.stdout.count("\n")) == (0, 2)
    assert re.findall(r"warning: log:(\d+): line skipped", result.stderr) == [*map(str, range(2, 13)), "14"]


def test_lines_left_out_are_told(watchword):
    def left_out(event, count):
        return [{"event": "lines left out", "node": "node-a", "count": count, "like": {"event": event}}]

    text = LOG + log(left_out("connection", 1000), left_out("tunnel failed", 5), left_out("connection", 1))
    first, _period, last = watchword("flows", "-f", "-", stdin=text).stderr.splitlines()
    assert "node node-a left connections out" in first
    assert last.endswith("1,001")


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        ("flows -f absent", "absent cannot be read: No such file"),
        ("suggest .", ". cannot be read: Is a directory"),
        ("suggest -", "<stdin> is not a flow log"),
        ("flows -f - --to shop/deploy/db", "NAMESPACE/sa/NAME"),
        ("flows -f log --follow", "tail -F"),
        ("flows --kubeconfig absent", "no cluster is set up"),
    ],
)
def test_bad_input_gets_a_sentence(watchword, arguments, sentence):
    result = watchword(*arguments.split(), stdin="kind: Pod\n" * 500)
    assert (result.exit_code, result.stdout) == (2, "")
    assert sentence in result.stderr.splitlines()[-1]
    assert result.stderr.count("\n") < 25


def test_a_bookmark_resumes_with_no_repeat_and_no_gap():
    stamps = {"a": "00.1", "b": "01.2", "c": "01.5", "d": "01.5", "e": "01.5", "f": "02.0", "set back": "00.0"}
    whole = [f"2025-03-01T11:00:{stamp}00000000+01:00 {text}" for text, stamp in stamps.items()]
    bookmark = Bookmark(datetime(2025, 3, 1, 10, 0, 1, tzinfo=UTC))
    assert list(filter(bookmark.advance, whole[:4])) == whole[1:4]
    assert bookmark.resume() == {"sinceTime": "2025-03-01T10:00:01Z"}
    assert list(filter(bookmark.advance, whole[1:])) == whole[4:]


def test_since_reaches_back_by_days(watchword):
    [line] = lines(CLUSTER, "203.0.113.9", "shop/web", 53, "UDP")
    text = log([line | {"time": (datetime.now(UTC) - timedelta(days=age)).isoformat()} for age in (6, 8)])
    assert [len(read(watchword, "--since", since, stdin=text)) for since in ("5d", "7d")] == [0, 1]
    result = watchword("flows", "-f", "-", "-o", "json", "--since", "9d", stdin=text)
    assert result.stdout.count("\n") == 2
    assert "warning: --since reaches further back than the log" in result.stderr


def test_it_says_what_period_a_log_covers(watchword):
    text = log([{"event": "ready", "time": "2025-03-01T10:30:00+01:00"}]) + LOG
    for command in (["flows", "-f", "-"], ["suggest", "-"]):
        assert "the log covers 2025-03-01T09:30:00Z to 2025-03-01T10:00:07Z" in watchword(*command, stdin=text).stderr
