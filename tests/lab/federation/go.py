"""Building the gateway, with the machine's Go if that is new enough, and else with conda-forge's."""

import asyncio
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).with_name("gateway")
_OLDEST = 24  # Go 1.24 was the first to let a program set HTTP/2's windows
# The compiler's time counts here, and the program's does not.
_BUILD = ("build", "-buildvcs=false", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w")


def gateway_program():
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "watchword", "go")
    home.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sorted(_SOURCE.iterdir()))).hexdigest()
    program = home / f"gateway-{digest[:16]}"
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            environment = os.environ | {"CGO_ENABLED": "0", "GOTOOLCHAIN": "local", "GOPROXY": "off"}
            subprocess.run([_compiler(home), *_BUILD, "-o", program], cwd=_SOURCE, env=environment, check=True)
    return program


def _compiler(home):
    if found := shutil.which("go"):
        version = re.search(r"go1\.(\d+)", subprocess.run([found, "version"], text=True, capture_output=True).stdout)
        if version and int(version[1]) >= _OLDEST:
            return found
    asyncio.run(_install_from_conda_forge(home))
    return home / "env/bin/go"


async def _install_from_conda_forge(home):
    from rattler import Gateway, VirtualPackage, install, solve  # large, and needed once

    gateway, wanted = Gateway(cache_dir=home / "repodata"), [f"go-nocgo>=1.{_OLDEST}"]
    records = await solve(["conda-forge"], wanted, gateway=gateway, virtual_packages=VirtualPackage.detect())
    await install(records, home / "env", cache_dir=home / "packages", show_progress=False)
