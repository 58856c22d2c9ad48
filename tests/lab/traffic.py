"""Connections that are kept busy, or left stalled, while a test does something to the mesh."""

import fcntl
import os
import struct
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tests.lab.site import PATIENCE, read, talks

_BLOCK = os.urandom(1 << 20)


def fill(sender):
    """Send until nothing more is taken, and return how many bytes were. They are the start of `filling`."""
    sender.settimeout(0.3)
    sent = 0
    with suppress(TimeoutError):
        while True:
            sent += sender.send(memoryview(_BLOCK)[sent % len(_BLOCK) :])
            assert sent < 256 << 20, "nothing pushed back"
    sender.settimeout(PATIENCE)
    return sent


def filling(count):
    return (_BLOCK * (count // len(_BLOCK) + 1))[:count]


def unacknowledged(sender):
    return struct.unpack("i", fcntl.ioctl(sender, termios.TIOCOUTQ, bytes(4)))[0]


@contextmanager
def meanwhile(*steps):
    """Repeats each step on a thread of its own, until the block ends. Any failure of one fails the block."""
    stop = threading.Event()

    def repeat(step):
        rounds = 0
        while not stop.is_set() and rounds < 100_000:
            assert step()
            rounds += 1
        return rounds

    with ThreadPoolExecutor(len(steps)) as threads:
        repeating = [threads.submit(repeat, step) for step in steps]
        try:
            yield
        finally:
            stop.set()
    assert all(each.result() > 0 for each in repeating)


@contextmanager
def kept_busy_and_stalled(connect):
    """Make one connection that talks throughout the block, and one that is stalled both ways. Neither loses a byte."""
    busy, stalled = connect(), connect()
    with ThreadPoolExecutor(2) as threads:
        counts = list(threads.map(fill, stalled))
    with meanwhile(lambda: talks(*busy, os.urandom(1000)) and not threading.Event().wait(0.005)):
        yield
    assert talks(*busy)
    # Both at once, since Go's server gives a stream no credit while its own data on that stream waits for some.
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(read, stalled[::-1], counts)) == list(map(filling, counts))
