"""The programs that the benchmark runs. They are unpacked into a cache and never installed, so no service starts."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.errors import BenchError

# Each is a Debian package and a program of the same name. With the option, it prints its version.
_VERSION_OPTIONS = {"haproxy": "-v", "nginx": "-v", "iperf3": "--version", "sockperf": "--version", "wrk": "--version"}
# OpenSSL 3.0 halves HAProxy's handshake rate. A binary that was built for it runs on any later 3.x, and not on 4.
_OLDEST_OPENSSL = (3, 5)
_OPENSSL = "openssl>=3.5,<4"

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "watchword", "bench")
_DEBIAN, _CONDA = _CACHE / "debian", _CACHE / "conda"


def fetch_missing() -> None:
    with _cache_locked():
        if missing := [name for name in _VERSION_OPTIONS if not shutil.which(name, path=environment()["PATH"])]:
            _unpack_from_debian(missing)
        if not (_CONDA / "lib/libssl.so.3").exists():
            asyncio.run(_install_openssl())


def debian_program(name: str, package: str) -> str:
    """The path of a program. Its package is fetched if the machine lacks it."""
    with _cache_locked():
        if not shutil.which(name, path=environment()["PATH"]):
            _unpack_from_debian([package])
    if not (path := shutil.which(name, path=environment()["PATH"])):
        raise BenchError(f"Debian's {package} has no {name}")
    return path


def environment() -> dict[str, str]:
    path = [_DEBIAN / "usr/bin", _DEBIAN / "usr/sbin", os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"]
    libraries = [_CONDA / "lib", *_DEBIAN.glob("usr/lib/*-linux-*"), _DEBIAN / "usr/lib"]
    return {"PATH": ":".join(map(str, path)), "LD_LIBRARY_PATH": ":".join(map(str, libraries)), "LC_ALL": "C"}


def own(module: str, *arguments: object) -> list[str]:
    """The command for one of the benchmark's own programs. Python must not find the libraries that were fetched."""
    variables = ["LD_LIBRARY_PATH=", f"PYTHONPATH={Path(__file__).parent.parent}"]
    return ["env", *variables, sys.executable, "-m", f"bench.{module}", *map(str, arguments)]


def versions() -> dict[str, str]:
    """Raises if HAProxy would run on an OpenSSL that handicaps it."""
    found = {name: _find(r"(\d+\.\d+[\w.+-]*)", name, option) for name, option in _VERSION_OPTIONS.items()}
    openssl = _find(r"Running on OpenSSL version : OpenSSL (\S+)", "haproxy", "-vv")
    if tuple(map(int, openssl.split(".")[:2])) < _OLDEST_OPENSSL:
        raise BenchError(f"HAProxy runs on OpenSSL {openssl}, and a fair comparison needs {_OPENSSL}")
    return found | {"haproxy_openssl": openssl}


@contextmanager
def _cache_locked() -> Iterator[None]:
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _find(pattern: str, *command: str) -> str:
    # The exit status is of no use: wrk's is 1 after it has printed its version.
    said = subprocess.run(command, env=environment(), text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if "error while loading" in said.stdout or not (match := re.search(pattern, said.stdout)):
        raise BenchError(f"{command[0]} gave no version; delete {_CACHE} to fetch it again. It said:\n{said.stdout}")
    return match[1]


def _unpack_from_debian(packages: list[str]) -> None:
    if not shutil.which("apt-get"):
        raise BenchError(f"install these programs: {', '.join(packages)}")
    try:
        _download_and_unpack(packages)
    except BenchError:  # apt's lists may be missing or out of date
        if os.geteuid() != 0:
            raise
        _apt("update")
        _download_and_unpack(packages)


def _download_and_unpack(packages: list[str]) -> None:
    plan = _apt("install", "--simulate", "--no-install-recommends", *packages)
    with tempfile.TemporaryDirectory() as downloads:
        _apt("download", *re.findall(r"^Inst (\S+)", plan, re.MULTILINE), directory=downloads)
        for archive in Path(downloads).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, _DEBIAN], check=True)


def _apt(*arguments: str, directory: str | None = None) -> str:
    result = subprocess.run(["apt-get", *arguments], cwd=directory, text=True, capture_output=True)
    if result.returncode:
        raise BenchError(f"apt-get {arguments[0]} failed; as root, run apt-get update. It said:\n{result.stderr}")
    return result.stdout


async def _install_openssl() -> None:
    from rattler import Gateway, VirtualPackage, install, solve  # large, and needed once

    gateway = Gateway(cache_dir=_CACHE / "repodata")
    records = await solve(["conda-forge"], [_OPENSSL], gateway=gateway, virtual_packages=VirtualPackage.detect())
    await install(records, _CONDA, cache_dir=_CACHE / "packages", show_progress=False)
