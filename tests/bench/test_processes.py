import subprocess
import sys

import pytest

from bench import processes
from bench.proxies import Proxies

BURNT_SECONDS, HELD_BYTES = 0.1, 32 << 20
# It does its work in a thread that has ended by the time of the reading.
RELAY = f"""
import os, sys, threading, time
def burn():
    while time.thread_time() < {BURNT_SECONDS}:
        pass
print(os.getpid(), flush=True)
sys.stdin.readline()
held = b"x" * {HELD_BYTES}
thread = threading.Thread(target=burn)
thread.start()
thread.join()
print(flush=True)
sys.stdin.readline()
"""


@pytest.fixture
def agent():
    """An idle shell, whose grandchild works when it is sent a line, and exits at the next."""
    command = ["sh", "-c", '("$@"; true); echo; read line', "sh", sys.executable, "-Sc", RELAY]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        yield process


def advance(agent):
    agent.stdin.write(b"\n")
    agent.stdout.readline()


def test_a_proxy_is_charged_for_its_descendants(agent):
    relay = int(agent.stdout.readline())
    assert relay in processes.with_descendants([agent.pid])
    assert processes.with_descendants([relay]) == [relay]

    proxies = Proxies(None, "", (agent.pid,))
    cpu, memory = proxies.cpu_seconds(), proxies.resident_bytes()
    advance(agent)
    assert proxies.cpu_seconds() - cpu >= BURNT_SECONDS
    assert proxies.resident_bytes() - memory > 0.9 * HELD_BYTES

    advance(agent)
    assert processes.with_descendants([agent.pid]) == [agent.pid]
    assert proxies.cpu_seconds() - cpu > BURNT_SECONDS / 2  # what was reaped is counted in ticks
