"""The commands on a system that is not Linux, which is imitated by taking Linux's own names out of Python."""

import json
import subprocess
import sys

import pytest

from proxy.relay import choice
from tests import manifests as m
from watchword.cli import options

SHOP = m.ROOT / "examples/shop"
PORTABLE = [
    ["--help"],
    ["check", SHOP],
    ["explain", "-f", SHOP, "shop/api", "shop/db", "5432"],
    ["verify", SHOP],
    ["matrix", "-f", SHOP, "-o", "html"],
    ["diff", "-f", SHOP, "--to", SHOP],
    ["flows", "-f", "/dev/null"],
    ["suggest", "/dev/null"],
    ["quarantine", "shop/api", "--dry-run"],
    ["preflight", "--help"],
    ["status", "--help"],
    ["ca", "bundle", "--help"],
    ["completion", "zsh"],
]
LINUX_ONLY = {
    "relay": ["relay", "--name", "first"],
    "lab": ["lab", "up", "-f", SHOP],
    "agent": ["agent", "--help"],
    "sidecar": ["sidecar"],
    "issuer": ["issuer"],
    "bundle-server": ["bundle-server"],
    "cleanup": ["cleanup"],
    "verify --live": ["verify", "--live", SHOP],
}
# The libraries are imported first, since each has code of its own for a real macOS.
AS_ON_MACOS = """
import json, os, platform, socket, sys
import kubernetes, trio
from click.testing import CliRunner

platform.system = lambda: "Darwin"
socket.TCP_KEEPALIVE = socket.TCP_KEEPIDLE; del socket.TCP_KEEPIDLE
for name in "AF_NETLINK AF_PACKET IP_TRANSPARENT SO_MARK SO_PEERCRED TCP_USER_TIMEOUT".split():
    delattr(socket, name)
del os.sched_getaffinity, os.pidfd_open, os.O_PATH

from watchword.cli.main import main

results = [CliRunner().invoke(main, each, catch_exceptions=False) for each in json.load(sys.stdin)]
loaded = [name for name in sys.modules if name.startswith(("kernel.", "proxy."))]
print(json.dumps([[[each.exit_code, each.output] for each in results], loaded]))
"""


@pytest.fixture(scope="module")
def on_macos():
    """The exit status and output of every command above, and the low-level modules that they imported."""
    commands = json.dumps([*PORTABLE, *LINUX_ONLY.values()], default=str)
    run = subprocess.run([sys.executable, "-P", "-c", AS_ON_MACOS], input=commands, text=True, capture_output=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_the_commands_that_need_no_node_work_without_linux(on_macos):
    results, loaded = on_macos
    assert [status for status, _ in results[: len(PORTABLE)]] == [0] * len(PORTABLE)
    assert results[2][1].startswith("allow: shop/api -> shop/db 5432/TCP")
    # The first is plain Python. The second uses nothing of Linux until an agent's socket is called.
    assert loaded == ["kernel.compat", "kernel.unix"]


def test_the_other_commands_say_that_they_need_linux(on_macos):
    results, _ = on_macos
    assert results[len(PORTABLE) :] == [
        [2, f"error: watchword {name} needs Linux, and this is Darwin; run it on a Linux machine or in a VM\n"]
        for name in LINUX_ONLY
    ]
    assert results[0][1].count("Needs Linux.") == 7


def test_the_option_offers_the_relays_that_there_are():
    assert options.RELAYS == choice.RELAYS
