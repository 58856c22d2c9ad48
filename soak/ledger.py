"""What a run has done and found, and the windows in which a fault may make a connection fail."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

import click
from msgspec import Struct

from soak.cluster import Route

_MOST_SHOWN = 50  # of each finding


class Finding(Enum):
    CORRUPTED = "corrupted or truncated streams"
    ADMITTED = "wrongly admitted connections"
    PLAINTEXT = "plaintext packets on the wire"
    UNSEEN = "packets that the taps missed"
    FAILED = "failures outside a fault's window"


class Failure(NamedTuple):
    route: Route
    reason: str
    opened_at: float
    step_began_at: float  # the connect, or the exchange of one block
    noticed_at: float
    connecting: bool


class Harm(Enum):
    """What a fault is allowed to break."""

    CONNECTIONS = auto()  # any that is open meanwhile
    STEPS = auto()  # a connect or an exchange that is under way meanwhile
    CONNECTS = auto()  # a connect that is under way meanwhile


class Window(Struct):
    fault: str
    harm: Harm
    routes: Sequence[Route]
    start: float
    end: float = math.inf

    def excuses(self, failure: Failure) -> bool:
        if failure.route not in self.routes or (self.harm is Harm.CONNECTS and not failure.connecting):
            return False
        since = failure.opened_at if self.harm is Harm.CONNECTIONS else failure.step_began_at
        return since <= self.end and self.start <= failure.noticed_at


class Ledger:
    def __init__(self) -> None:
        self.expected: set[Finding] = set()  # by a control, and so not shown
        self.findings: Counter[Finding] = Counter()
        self.work: Counter[str] = Counter()
        self.excused: Counter[str] = Counter()
        self.windows: list[Window] = []
        self._began_at = time.monotonic()

    def say(self, text: str) -> None:
        click.echo(f"{time.monotonic() - self._began_at:7.1f}  {text}")

    def find(self, finding: Finding, detail: str, count: int = 1) -> None:
        if finding not in self.expected and self.findings[finding] < _MOST_SHOWN:
            self.say(f"FOUND {finding.value}: {detail}")
        self.findings[finding] += count

    def fail(self, failure: Failure) -> None:
        if window := next((each for each in self.windows if each.excuses(failure)), None):
            self.excused[window.fault] += 1
        else:
            step = "a connect" if failure.connecting else "an exchange"
            waited, age = (failure.noticed_at - each for each in (failure.step_began_at, failure.opened_at))
            self.find(Finding.FAILED, f"{failure.route}, {age:.1f} s old: {step} of {waited:.1f} s: {failure.reason}")

    @contextmanager
    def window(self, fault: str, harm: Harm, routes: Sequence[Route]) -> Iterator[None]:
        window = Window(fault, harm, routes, time.monotonic())
        self.windows.append(window)
        try:
            yield
        finally:
            window.end = time.monotonic()
