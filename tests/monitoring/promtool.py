"""Prometheus's own checker, from Debian. The package is only unpacked, since installing it would start a server."""

import fcntl
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


def promtool(*arguments, stdin=""):
    result = subprocess.run([_program(), *arguments], input=stdin, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@functools.cache
def _program():
    if found := shutil.which("promtool"):
        return found
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "watchword", "promtool")
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "promtool").exists():
            _fetch(home)
    return home / "promtool"


def _fetch(home):
    download = "apt-get -qq download prometheus"
    script = f"{{ {download} || {{ apt-get -qq update && {download}; }}; }} && dpkg-deb --extract prometheus_*.deb ."
    with tempfile.TemporaryDirectory(dir=home) as work:
        result = subprocess.run(["sh", "-c", script], cwd=work, text=True, capture_output=True)
        program = Path(work, "usr/bin/promtool")
        if result.returncode or not program.exists():
            # In CI a skip would pass unseen.
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"promtool is not to be had: {result.stderr}")
        program.rename(home / "promtool")
