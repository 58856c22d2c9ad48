"""What `flows` does when a server lacks the record or the logs, or forbids them. tests/cluster has a real server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.watchword.analysis.flows.logs import lines, shop
from tests.watchword.analysis.flows.records import DENIED, ago, flow, records, report
from tests.watchword.analysis.flows.test_record import rows_of

GROUP = "/apis/watchword.dev/v1alpha1"
AGENTS = "/api/v1/namespaces/watchword/pods"
RECORDS = records(flow("ingress", "shop/db", "shop/api", 5432, count=100, last=ago(minutes=2), audit=DENIED))
LINE = lines(shop(), "shop/api", "shop/db", 5432)[1]


def logs_at(*times):
    """The paths of one agent, whose log has a line at each of these times."""
    return {
        AGENTS: [{"metadata": {"name": "agent"}, "spec": {"nodeName": "node-b"}, "status": {"phase": "Running"}}],
        f"{AGENTS}/agent/log": "".join(f"{time} {json.dumps(LINE | {'time': time})}\n" for time in times),
    }


LOGS = logs_at(ago(minutes=3), ago(seconds=1))
WHOLE = {f"{GROUP}/flowrecords": RECORDS, f"{GROUP}/namespacereports": [report("shop")]}
OWN = {path.replace(GROUP, f"{GROUP}/namespaces/shop"): items for path, items in WHOLE.items()}


@pytest.fixture
def ask(watchword):
    """Runs a command against a server that has these paths, and forbids the rest. A number is a status."""
    served = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = served.get(self.path.partition("?")[0], 403)
            self.send_response(answer if isinstance(answer, int) else 200)
            self.end_headers()
            fields = {"metadata": {}, "items": answer, "message": "refused"}
            self.wfile.write((answer if isinstance(answer, str) else json.dumps(fields)).encode())

        def log_message(self, *_):
            pass

    def run(paths, *arguments):
        served.clear()
        served.update(paths)
        return watchword(*arguments, "--kubeconfig", "kubeconfig")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "shop"}}],
            "current-context": "c",
        }
        Path("kubeconfig").write_text(json.dumps(config))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield run
        server.shutdown()


@pytest.mark.parametrize(
    ("paths", "count", "sentence"),
    [
        # An id made from the time would differ between pytest's workers, and stop the run.
        pytest.param(WHOLE | LOGS, "101", f"note: the record covers {ago(days=7)} to 2", id="record-and-logs"),
        (OWN, "100", "note: you may read only the record of shop"),
        (WHOLE, "100", "note: only the record was read: you may not read the agents' logs"),
        (WHOLE | {AGENTS: []}, "100", "warning: only the record was read: namespace watchword holds no"),
        (LOGS, "2", "warning: only the agents' logs were read: you may not list flowrecords"),
        (LOGS | dict.fromkeys(WHOLE, 404), "2", "note: only the agents' logs were read: this cluster keeps no"),
        (LOGS | {path: [] for path in WHOLE}, "2", "note: only the agents' logs were read: nothing has been recorded"),
    ],
)
def test_it_uses_what_it_can_read_and_says_so(ask, paths, count, sentence):
    result = ask(paths, "flows")
    [row] = rows_of(result)
    assert (result.exit_code, row.rpartition(" ")[2]) == (0, count)
    assert sentence in result.stderr
    suggestion = ask(paths, "suggest")
    assert "from: [{serviceAccount: {namespace: shop, name: api}}]" in suggestion.stdout
    assert sentence in suggestion.stderr


def test_since_is_held_against_the_logs_when_only_they_are_read(ask):
    logs = logs_at(ago(hours=3), ago(seconds=1))
    for since, warned in (("2h", False), ("168h", True)):
        result = ask(WHOLE | logs, "flows", "-o", "json", "--since", since)
        assert result.stdout.count("\n") == 1 + warned
        assert f"the agents' logs cover {ago(hours=3)} to now" in result.stderr
        assert ("warning: --since reaches further back than the log of node-b" in result.stderr) is warned


def test_a_short_since_is_warned_of_without_the_logs(ask):
    cases = (OWN, "10m"), (OWN, "1h"), (WHOLE | LOGS, "10m")
    warned = ["may hide flows" in ask(paths, "flows", "--since", since).stderr for paths, since in cases]
    assert warned == [True, False, False]


def test_a_saved_record_reads_as_the_clusters(ask, watchword):
    copy = ask(OWN, "flows", "-o", "record").stdout
    read_back = watchword("flows", "-f", "-", stdin=copy)
    assert rows_of(read_back) == rows_of(ask(OWN, "flows")) != []
    assert f"covers {ago(days=7)}" in read_back.stderr


@pytest.mark.parametrize(
    ("paths", "arguments", "sentence"),
    [
        (OWN, "flows -n pay", "you may not list flowrecords in namespace pay, and the agents' logs cannot be read"),
        (OWN, "flows -o json", "but the table, -o record and `watchword suggest` with no LOG do not"),
        (OWN, "flows -o record --since 1h", "only -n can narrow it"),
        (LOGS | dict.fromkeys(WHOLE, 404), "flows -o record", "keeps no lasting record"),
        (LOGS | dict.fromkeys(WHOLE, 500), "flows", "500"),
    ],
)
def test_what_cannot_be_answered_is_an_error(ask, paths, arguments, sentence):
    result = ask(paths, *arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert sentence in result.stderr
