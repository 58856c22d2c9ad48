"""Clients with real resolvers: glibc's, musl's and Go's. fetch.c says what they do."""

import atexit
import fcntl
import functools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.lab.federation.go import _BUILD, _compiler
from tests.lab.site import PROGRAMS

LIBRARIES = ["glibc", "musl", "Go"]
SEARCH_PATH = ["shop.svc.cluster.local", "svc.cluster.local", "cluster.local"]

_HERE = Path(__file__).parent
# The client gets an /etc of its own. An empty /run hides the machine's nscd, which would answer in its place.
_WITH_OWN_ETC = 'mount -n -t tmpfs none /run && mount -n --bind "$0" /etc && exec "$1"'


class Client:
    def __init__(self, process):
        self._process = process

    def fetch(self, name):
        """The outcome for each address of the name. An address in place of a name needs no look-up."""
        print(name, file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, "the client has ended"
        return dict(word.split("=") for word in line.split())

    def retransmitted_syns(self):
        """The count for the whole pod, since it was made."""
        lines = Path(f"/proc/{self._process.pid}/net/netstat").read_text().splitlines()
        names, values = (line.split() for line in lines if line.startswith("TcpExt:"))
        return int(values[names.index("TCPSynRetrans")])


@contextmanager
def client(in_pod, library, resolver, *options):
    """`in_pod` is the start of a command that runs there. The resolv.conf is the kubelet's, with these options."""
    with tempfile.TemporaryDirectory() as directory:
        etc, program = Path(directory), _program(library)
        (etc / "nsswitch.conf").write_text("hosts: dns\n")
        lines = f"search {' '.join(SEARCH_PATH)}", f"nameserver {resolver}", " ".join(["options ndots:5", *options])
        (etc / "resolv.conf").write_text("".join(f"{line}\n" for line in lines))
        command = [*in_pod, "unshare", "--mount", "--propagation=private", "sh", "-c", _WITH_OWN_ETC, etc, program]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=PROGRAMS) as run:
            started = Client(run)
            assert started.fetch("127.0.0.1") == {"127.0.0.1": "refused"}  # it answers, so it is in the pod
            yield started


@functools.cache
def _program(library):
    directory = tempfile.mkdtemp(prefix="watchword-fetch-")
    atexit.register(shutil.rmtree, directory)
    program = Path(directory, "fetch")
    if library == "Go":
        _build_with_go(program)
    else:
        compiler = {"glibc": ["cc"], "musl": ["musl-gcc", "-static"]}[library]
        subprocess.run([*compiler, "-o", program, _HERE / "fetch.c"], check=True)
    return program


def _build_with_go(program):
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "watchword", "go")
    environment = os.environ | {"CGO_ENABLED": "0", "GOTOOLCHAIN": "local", "GOPROXY": "off"}
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        compiler = _compiler(home)
    subprocess.run([compiler, *_BUILD, "-o", program, _HERE / "fetch.go"], env=environment, check=True)
