"""The node's attachments: the pod networks that the CNI plugin has reported, or that discovery has found.

They are kept in a file, because the runtime does not report them again to an agent that restarts.
"""

import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from kernel.files import replacing
from kernel.netns import NetworkNamespace
from kernel.routing import far_end
from policy.addresses import Address, parse_address
from policy.nftables import syntax
from policy.objects import Pod, Ref
from watchword.agent.protocol import Add
from watchword.errors import WatchwordError

FILE_NAME = "attachments.json"
_FORMAT = 1

log = structlog.get_logger()


class _Record(Struct):
    request: Add
    inode: int  # of the network namespace, since its path may be used again for another
    interface: str


class _Stored(Struct):
    format: int
    attachments: list[_Record]


class Attachment:
    """One sandbox's network: its open namespace, its addresses, and `interface`, the node's end of its link."""

    def __init__(self, request: Add, interface: str | None = None) -> None:
        """Give the interface if it is known. Otherwise it is found by the pod's address, which the pod can change."""
        self.request = request
        self.ref = Ref("Pod", request.namespace, request.name)
        # Whether discovery found the pod. It names a sandbox after its namespace's file, which a runtime does not.
        self.discovered = request.sandbox == Path(request.netns).name
        try:
            self.addresses = tuple(map(parse_address, request.addresses))
            self.gateways = tuple(map(parse_address, request.gateways))
            if not self.addresses:
                raise ValueError("it has no address")
            self.namespace, self.interface = _open_pod_namespace(request.netns, self.addresses, interface)
            self.node_index = socket.if_nametoindex(self.interface)
        except (OSError, ValueError) as error:
            raise WatchwordError(f"the network of pod {self.ref} cannot be used: {error}") from None

    @property
    def gone(self) -> bool:
        """Whether the runtime has removed the sandbox. The agent is not always told."""
        try:
            return Path(self.request.netns).stat().st_ino != self.namespace.inode
        except FileNotFoundError:
            return True

    def belongs_to(self, pod: Pod) -> bool:
        """Whether this is the network of that running pod, and not of an earlier one with the same name."""
        same_uid = not (pod.uid and self.request.uid) or pod.uid == self.request.uid
        return pod.ref == self.ref and same_uid and not (pod.finished or pod.host_network)


class Attachments:
    """All of the node's attachments. Every change is written to the file."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.directory = file.parent
        self._by_sandbox: dict[str, Attachment] = {}
        self._removed: list[Attachment] = []
        self.read_again()

    def read_again(self) -> None:
        """Replace the attachments with the file's, which another agent has written. The old ones must not be in use."""
        while self._by_sandbox:
            self._by_sandbox.popitem()[1].namespace.close()
        for record in self._load():
            try:
                attachment = Attachment(record.request, record.interface)
            except WatchwordError as error:
                log.info("pod left while the agent was down", reason=str(error))
                continue
            if attachment.namespace.inode == record.inode:
                self._by_sandbox[record.request.sandbox] = attachment
            else:
                attachment.namespace.close()

    def __iter__(self) -> Iterator[Attachment]:
        return iter(self._by_sandbox.values())

    def add(self, request: Add) -> Attachment:
        """Add an attachment, and remove those that it supersedes. A repeated request gives the existing one."""
        with self.adding() as add:
            return add(request)

    @contextmanager
    def adding(self) -> Iterator[Callable[[Add], Attachment]]:
        """Gives a function like `add`, for adding several and writing the file once at the end."""
        before = self._by_sandbox.copy()
        try:
            yield self._add
        finally:
            if self._by_sandbox != before:
                self._save()

    def _add(self, request: Add) -> Attachment:
        attachment = Attachment(request)
        for other in list(self):
            if other.request == request and other.namespace.inode == attachment.namespace.inode:
                attachment.namespace.close()
                return other
            # A pod has one sandbox, and a link has one pod. The runtime may never have reported the earlier one's end.
            same_pod = (other.ref, other.request.uid) == (attachment.ref, request.uid)
            if same_pod or other.request.sandbox == request.sandbox or other.interface == attachment.interface:
                self.remove(other.request.sandbox)
        self._by_sandbox[request.sandbox] = attachment
        return attachment

    def remove(self, sandbox: str) -> None:
        attachment = self._by_sandbox.pop(sandbox, None)
        if attachment:
            self._removed.append(attachment)
            self._save()

    def take_removed(self) -> list[Attachment]:
        """Those removed since the last call. The caller closes their namespaces, once the proxy has left them."""
        removed, self._removed = self._removed, []
        return removed

    def with_true_addresses(self, pods: Iterable[Pod]) -> Iterator[Pod]:
        """The pods, each with its attachment's addresses if it has one. The runtime knows them before the API does."""
        by_ref = defaultdict(list)
        for attachment in self:
            by_ref[attachment.ref].append(attachment)
        for pod in pods:
            own = next((attachment for attachment in by_ref[pod.ref] if attachment.belongs_to(pod)), None)
            yield replace(pod, addresses=own.addresses) if own else pod

    def _load(self) -> list[_Record]:
        try:
            stored = msgspec.json.decode(self._file.read_bytes(), type=_Stored)
        except FileNotFoundError:
            return []
        except (OSError, msgspec.DecodeError) as error:
            raise WatchwordError(f"{self._file} cannot be read, so the node's pods are unknown: {error}") from None
        if stored.format != _FORMAT:
            raise WatchwordError(f"{self._file} is in format {stored.format}, and this agent reads format {_FORMAT}")
        return stored.attachments

    def _save(self) -> None:
        records = [_Record(attachment.request, attachment.namespace.inode, attachment.interface) for attachment in self]
        with replacing(self._file) as file:
            file.write(msgspec.json.encode(_Stored(_FORMAT, records)))


def _open_pod_namespace(path: str, addresses: tuple[Address, ...], known: str | None) -> tuple[NetworkNamespace, str]:
    """Open the namespace, and find the node's end of its link. This asks the kernel, since what CNIs report varies."""
    namespace = NetworkNamespace(path)
    try:
        if namespace.inode == Path("/proc/thread-self/ns/net").stat().st_ino:
            raise ValueError("its namespace is the node's own")
        interface = known or far_end(namespace, addresses[0])
        if interface is None:
            raise ValueError(f"{addresses[0]} is not on a veth pair with the node, so the node cannot police it")
        syntax.interface(interface)  # raises if the name cannot be written in a rule
        socket.if_nametoindex(interface)  # raises if it has gone
    except BaseException:
        namespace.close()
        raise
    return namespace, interface
