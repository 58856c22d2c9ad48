"""Starting a lab, and talking to one. This needs no privilege: the supervisor opens sockets in the lab on request."""

import os
import re
import secrets
import signal
import socket
import stat
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import msgspec

from watchword.errors import WatchwordError
from watchword.lab import protocol
from watchword.lab.protocol import Description, LabOptions, LabReply

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,49}")

DnsNames = Mapping[str, Sequence[str]]  # each name outside the cluster, with its IP addresses or one other name


class NotUpError(WatchwordError):
    """No lab of this name is running."""


class Lab:
    """A handle on a lab: a small cluster made of network namespaces, with a real Watchword agent on each node.

    Use it to try policies on real packets, with no Kubernetes. A lab's pods run no programs. Instead you open sockets
    in them, and use those like any others:

        options = LabOptions(trust_domain="cluster.local", certificate_seconds=3600)
        with Lab.temporary(options) as lab:
            lab.apply(documents)  # Kubernetes objects, as dicts
            with lab.open_socket("shop/web", socket.AF_INET, socket.SOCK_STREAM) as client:
                client.connect((address_of_api, 8080))

    `Lab(name)` starts nothing. It refers to the lab of that name, such as one from `watchword lab up --name`, and `up`
    starts it. A *target* is a pod as NAMESPACE/NAME, a node's name, or an IP address. An address that belongs to no pod
    or node becomes a host outside the cluster.

    Every method blocks until its work is done. Failures raise WatchwordError, or its subclass NotUpError if the lab is
    not running. A lab needs Linux, the `ip` program, libnftables, and either root or user namespaces. It has no link to
    the machine's own network.
    """

    def __init__(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise WatchwordError(f"{name!r} is not a valid lab name; write up to 50 letters, digits, '.', '-' and '_'")
        self.name = name
        self._directory = _labs_directory() / name

    @classmethod
    @contextmanager
    def temporary(cls, options: LabOptions) -> Iterator[Self]:
        """Start an empty lab for a `with` block. It ends with the block, or with this process if that dies first."""
        lab = cls(f"temporary-{secrets.token_hex(6)}")
        with lab._start(options, tied=True):
            yield lab

    def up(self, options: LabOptions, documents: Sequence[dict[str, Any]], dns_names: DnsNames | None = None) -> None:
        """Start the lab, and apply these Kubernetes objects. It outlives this process, and runs until `down`."""
        self._start(options, tied=False)
        try:
            self.apply(documents, dns_names)
        except BaseException:
            with suppress(WatchwordError):
                self.down()
            raise

    def apply(self, documents: Sequence[dict[str, Any]], dns_names: DnsNames | None = None) -> None:
        """Make these Kubernetes objects the lab's whole state, and return once the agents enforce it.

        Objects that are left out are deleted. The lab makes up what a control plane would add, such as nodes,
        addresses and EndpointSlices. If the objects are refused, the previous state stays in force.

        `dns_names`, even if empty, gives the lab DNS from then on. A resolver behind the Service kube-system/kube-dns
        answers for the Services, and for these outside names, which replace those of any earlier call.
        """
        names = None if dns_names is None else {name: list(values) for name, values in dns_names.items()}
        self._call(protocol.Apply(list(documents), names))

    def describe(self) -> Description:
        """What the lab is running. Its `documents` include what the lab made up, such as each pod's address."""
        description = self._call(protocol.Describe())[0].description
        assert description is not None
        return description

    def log_path(self, node: str) -> Path:
        """The file to which a node's agent logs."""
        from watchword.lab.agent_process import LOG_NAME  # Linux only, and this module must load on macOS

        directories = self.describe().agent_directories
        if node not in directories:
            raise WatchwordError(f"the lab has no node {node}; its nodes are {', '.join(directories)}")
        return Path(directories[node], LOG_NAME)

    def enter(self, target: str) -> None:
        """Move this process, which must have one thread, into a pod, a node or an outside host.

        In a pod of a lab that has DNS, it also gets a mount namespace, with that pod's /etc/resolv.conf.
        """
        from kernel import libc  # Linux only, and this module must load on macOS
        from kernel.netns import NetworkNamespace
        from watchword.lab.dns.mounts import use_resolv_conf

        location = self._call(protocol.Locate(target))[0].location
        assert location is not None
        network = NetworkNamespace(location.network_namespace)
        if location.user_namespace:
            with Path(location.user_namespace).open("rb") as user_namespace:
                libc.setns(user_namespace.fileno(), libc.CLONE_NEWUSER)
        network.join()
        network.close()
        if location.resolv_conf:
            use_resolv_conf(location.resolv_conf)

    def stop_agent(self, node: str, number: int = signal.SIGTERM) -> None:
        """Send a node's agent this signal, and wait for it to exit. `start_agent` or `apply` starts it again."""
        self._call(protocol.StopAgent(node, number))

    def start_agent(self, node: str) -> None:
        """Start a node's agent if it is not running, and wait until it has synced."""
        self._call(protocol.StartAgent(node))

    def restart_agent(self, node: str, *, kill: bool = False, relay: str | None = None) -> None:
        """Replace a node's agent with a hand-over, as in an upgrade. With `kill`, the old one dies as in a crash.

        `relay` is the new agent's `--relay`, if that is to differ.
        """
        self._call(protocol.RestartAgent(node, kill, relay))

    def replace_authority(self, pem: bytes) -> None:
        """Replace the CA's certificate and key, which every agent reads as its `--ca`. They notice within a second."""
        self._call(protocol.ReplaceAuthority(pem))

    def partition(self, *nodes: str) -> None:
        """Drop every packet between each of these nodes and the rest of the lab. Call it with none to undo that."""
        self._call(protocol.Partition(list(nodes)))

    def link(self, other: "Lab") -> None:
        """Route between the pods and outside hosts of two labs, until either ends."""
        if other.name == self.name:
            raise WatchwordError(f"lab {self.name} cannot be linked to itself; name two labs")
        ours, theirs = self.describe().link_end, other.describe().link_end
        for trial in (True, False):  # both labs check for clashing addresses before either changes anything
            self._call(protocol.LinkLabs(theirs, trial))
            other._call(protocol.LinkLabs(ours, trial))

    def down(self) -> bool:
        """End the lab and every process in it. Returns False if it was not up."""
        try:
            self._call(protocol.Down())
        except NotUpError:
            return False
        return True

    def open_socket(self, target: str, family: int, kind: int, number: int = 0) -> socket.socket:
        """A new socket in the target's network. `family`, `kind` and `number` are the arguments of `socket.socket`."""
        _, [descriptor] = self._call(protocol.OpenSocket(target, family, kind, number))
        os.set_inheritable(descriptor, False)
        return socket.socket(fileno=descriptor)

    def _start(self, options: LabOptions, *, tied: bool) -> subprocess.Popen[bytes]:
        from watchword.lab.agent_process import PYTHON_MODULE  # Linux only, and this module must load on macOS

        arguments = [str(self._directory), msgspec.json.encode(options).decode(), "tied" if tied else "free"]
        process = subprocess.Popen(
            [*PYTHON_MODULE, "watchword.lab.supervisor", *arguments],
            stdin=subprocess.PIPE if tied else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            start_new_session=True,
        )
        assert process.stdout is not None
        with process.stdout:
            output = process.stdout.read().decode(errors="replace").strip()
        if not output.endswith(protocol.LISTENING):
            process.wait()
            raise WatchwordError(output or "the lab's supervisor exited while starting, and gave no reason")
        return process

    def _call(self, request: protocol.Request) -> tuple[LabReply, list[int]]:
        with socket.socket(socket.AF_UNIX) as connection:
            try:
                connection.connect(str(self._directory / protocol.SOCKET_NAME))
            except (FileNotFoundError, ConnectionRefusedError):
                raise NotUpError(f"lab {self.name} is not up; start it with watchword lab up") from None
            try:
                connection.sendall(msgspec.json.encode(request) + b"\n")
                start, descriptors, _, _ = socket.recv_fds(connection, 65536, 1)
                with connection.makefile("rb") as rest:
                    reply = msgspec.json.decode(start + rest.read(), type=LabReply)
            except (OSError, msgspec.DecodeError):
                raise WatchwordError(f"lab {self.name} ended before it answered") from None
        if reply.error:
            raise WatchwordError(reply.error)
        return reply, descriptors


def _labs_directory() -> Path:
    # Not $TMPDIR: every shell of a user must find the same labs, and a socket's path must be short.
    directory = Path(f"/tmp/watchword-labs-{os.geteuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise WatchwordError(f"{directory} must be a directory that only you can use; remove it")
    return directory
