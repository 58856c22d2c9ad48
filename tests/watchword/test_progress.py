import io
import sys

import pytest

from watchword import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "quiet_seconds", "is_shown"), [(Terminal, 0, True), (Terminal, 60, False), (io.StringIO, 0, False)]
)
def test_only_long_work_on_a_terminal_shows_a_bar_and_no_item_is_lost(monkeypatch, stream, quiet_seconds, is_shown):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setenv("TERM", "xterm")
    pairs = [
        (file, line)
        for file in progress.with_progress("abc", "Reading")
        for line in progress.with_progress(iter(range(3)), "Parsing")
    ]
    assert pairs == [(file, line) for file in "abc" for line in range(3)]
    assert ("Reading" in sys.stderr.getvalue()) == is_shown == bool(sys.stderr.getvalue())
