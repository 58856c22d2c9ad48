"""The process that runs one lab. It holds the lab's namespaces, and is the parent of its agents.

`Lab` starts it with three arguments: the lab's directory, its options as JSON, and "tied" or "free". A tied supervisor
ends when its standard input closes, and so with the process that started it. A free one runs until it is asked to end.

The supervisor first leaves the machine's network, entering a user namespace too if it lacks the privilege. It locks the
lab's directory, so that a name has one lab, and listens on a Unix socket there. It then prints `protocol.LISTENING`, or
why it could not start, and redirects its output to a log. `Lab` waits for that end of output.

It has one thread, which entering a user namespace requires, and answers one request at a time. Clients need no
privilege: the supervisor opens sockets inside the lab for them, and passes back the descriptors.

When it ends, for any reason, so does the lab. The agents get a signal when their parent dies, and the namespaces have
no names that would keep them. A supervisor that is killed leaves its directory, which the next lab of that name clears.
"""

import fcntl
import os
import select
import shutil
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from kernel import nftables
from kernel.descriptors import raise_descriptor_limit
from kernel.unix import peer_of
from watchword.analysis.placement import manifest_of
from watchword.errors import WatchwordError
from watchword.lab import protocol
from watchword.lab.cluster import LabCluster
from watchword.lab.isolation import leave_the_machine
from watchword.lab.network import ip_program
from watchword.lab.protocol import Description, LabOptions, LabReply, Location
from watchword.system.core_dumps import leave_memory_out_of_core_dumps

_CLIENT_TIMEOUT = 30


class Supervisor:
    """Answers the requests of `watchword.lab.protocol` by acting on a `LabCluster`."""

    def __init__(self, directory: Path, options: LabOptions) -> None:
        # Fail early if either tool is missing.
        ip_program()
        nftables.load()
        self._directory = directory
        self._trust_domain = options.trust_domain
        # Labs start one at a time, so that each finds the earlier ones and can share their user namespace.
        with _startup_lock(directory.parent):
            in_user_namespace = leave_the_machine(list(_supervisors(directory.parent)))
            self._user_namespace = f"/proc/{os.getpid()}/ns/user" if in_user_namespace else None
            self._lock = _lock_directory(directory)
            self._cluster = LabCluster(directory, options)
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(str(directory / protocol.SOCKET_NAME))
            self._listener.listen(socket.SOMAXCONN)
        self._ended = False

    def serve(self, *, tied: bool) -> None:
        """Answer requests until one ends the lab or, if `tied`, until standard input closes."""
        watched = [self._listener.fileno(), *([sys.stdin.fileno()] if tied else [])]
        try:
            while not self._ended and sys.stdin.fileno() not in select.select(watched, [], [])[0]:
                client, _ = self._listener.accept()
                with client, suppress(OSError):
                    self._serve_client(client)
        finally:
            self._end()

    def _serve_client(self, client: socket.socket) -> None:
        client.settimeout(_CLIENT_TIMEOUT)
        with client.makefile("rb") as lines, ExitStack() as stack:
            line = lines.readline()
            try:
                answer = self._answer(msgspec.json.decode(line, type=protocol.Request))
            except (WatchwordError, OSError, msgspec.DecodeError, nftables.NftablesError) as error:
                answer = LabReply(error=str(error))
            if isinstance(answer, LabReply):
                client.sendall(msgspec.json.encode(answer))
            else:
                socket.send_fds(client, [msgspec.json.encode(LabReply())], [stack.enter_context(answer).fileno()])

    def _answer(self, request: protocol.Request) -> LabReply | socket.socket:
        cluster = self._cluster
        match request:
            case protocol.Apply(documents, dns_names):
                cluster.apply([manifest_of(document) for document in documents], dns_names)
            case protocol.Describe():
                directories = {name: str(node.agent.directory) for name, node in cluster.nodes.items()}
                documents = [manifest.document for manifest in cluster.manifests]
                description = Description(
                    documents, directories, cluster.authority, cluster.links.end, self._trust_domain, cluster.datapath
                )
                return LabReply(description=description)
            case protocol.Locate(target):
                host = cluster.locate(target)
                return LabReply(location=Location(host.namespace.path, self._user_namespace, cluster.resolv_conf(host)))
            case protocol.OpenSocket(target, family, kind, number):
                return cluster.locate(target).namespace.socket(family, kind, number)
            case protocol.StopAgent(node, number):
                cluster.agent(node).stop(number)
            case protocol.StartAgent(node):
                cluster.agent(node).start()
                cluster.agent(node).wait_until_started()
            case protocol.RestartAgent(node, kill, relay):
                cluster.agent(node).restart(kill=kill, arguments=[f"--relay={relay}"] if relay else [])
            case protocol.ReplaceAuthority(pem):
                cluster.replace_authority(pem)
            case protocol.Partition(nodes):
                cluster.partition(nodes)
            case protocol.LinkLabs(partner, trial):
                cluster.link(partner, trial=trial)
            case protocol.Down():
                self._end()
        return LabReply()

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            self._cluster.end()
            shutil.rmtree(self._directory, ignore_errors=True)
            self._lock.close()


@contextmanager
def _startup_lock(labs: Path) -> Iterator[None]:
    with (labs / ".starting").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _supervisors(labs: Path) -> Iterator[int]:
    """The process ids of the supervisors of the labs that are up."""
    for path in labs.glob(f"*/{protocol.SOCKET_NAME}"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock:
            sock.connect(str(path))
            yield peer_of(sock).pid


def _lock_directory(directory: Path) -> BinaryIO:
    """Lock the lab's name for this process's life, and clear what a killed lab of that name left."""
    directory.mkdir(mode=0o700, exist_ok=True)
    lock = (directory / "lock").open("wb")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise WatchwordError(
            f"lab {directory.name} is already up; use lab apply or lab down, or another --name"
        ) from None
    for entry in directory.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        elif entry.name != "lock":
            entry.unlink()
    return lock


def main(directory: str, options: str, lifetime: str) -> None:
    leave_memory_out_of_core_dumps()  # it holds the lab's CA, which its agents read through /proc
    raise_descriptor_limit()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        supervisor = Supervisor(Path(directory), msgspec.json.decode(options, type=LabOptions))
    except (WatchwordError, OSError, nftables.NftablesError) as error:
        sys.exit(str(error))
    print(protocol.LISTENING, flush=True)
    with Path(directory, "supervisor.log").open("wb") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    supervisor.serve(tied=lifetime == "tied")


if __name__ == "__main__":
    main(*sys.argv[1:])
