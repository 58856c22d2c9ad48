import json
import subprocess
import sys
from datetime import UTC, datetime


def logged(statements):
    """In a process of its own, since the configuration is global."""
    setup = "import structlog, watchword.telemetry as t; t.log_as_json(node='a'); log = structlog.get_logger()\n"
    return subprocess.run([sys.executable, "-c", setup + statements], capture_output=True, check=True).stdout


def test_any_text_stays_one_line_of_ascii():
    texts = ["plain", 'a"b\n\x1b[2J', "\x9b2J\u2028é", "\udc80"]
    before = datetime.now(UTC)
    output = logged(f"for text in {texts!r}: log.warning('seen', text=text, other=range(2))")
    assert all(32 <= byte < 127 for byte in output.replace(b"\n", b""))
    lines = [json.loads(line) for line in output.splitlines()]
    assert all(before <= datetime.fromisoformat(line.pop("time")) <= datetime.now(UTC) for line in lines)
    common = {"event": "seen", "node": "a", "other": "range(0, 2)", "level": "warning"}
    assert lines == [common | {"text": text} for text in texts]


def test_a_traceback_shows_no_variable():
    line = json.loads(logged("key = 'sec' + 'ret'\ntry: key / 2\nexcept TypeError: log.exception('failed')"))
    assert line["level"] == "error"
    assert "TypeError" in line["exception"]
    assert "secret" not in str(line)


def test_a_flood_is_counted_and_hides_no_other_source_or_verdict():
    flood = "for _ in range(2000): log.info('connection', source={'address': 'a'}, verdict='allow')\n"
    others = "log.info('connection', source={'address': 'a'}, verdict='deny'); log.info('connection', source='b')"
    lines = list(map(json.loads, logged(flood + others).splitlines()))
    summaries = [line for line in lines if line["event"] == "lines left out"]
    allowed = [line for line in lines if line.get("verdict") == "allow"]
    assert [line["like"] for line in summaries] == [{"event": "connection", "source": "a", "verdict": "allow"}]
    assert (len(allowed), summaries[0]["count"], len(lines)) == (500, 1500, 503)
