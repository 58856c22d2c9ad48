"""Guards: what ties an open connection to the decision that allowed it.

A decision lasts as long as its connection. So each connection in a tunnel or an HBONE link has a guard at both ends,
which the pod's `Authorizer` keeps in a `GuardIndex`. After a change in the cluster the authorizer decides the guarded
flows again, and revokes each guard whose flow is now denied or has lost a pod. A guard knows nothing of policy. It
only knows how to stop its connection, and that depends on how far the connection has got:

    stage                        set by                    `revoke` then
    a tunnel is being set up     `with guard:`             cancels the block
    a tunnel has the connection  on_revoke(tunnel.abort)   resets the tunnel, and so the applications at both ends
    an HBONE stream has it       on_revoke(stream.abort)   resets that stream and its application, but not the link

The connections that the relay process carries share a guard for each link and port: see links/link.py.

If the client's SYN is still held at that point, `Outbound` decides it again from the start, and may then refuse it.
Whoever owns the connection calls `release` when it is over, which takes the guard out of the index.

The receiving end of a tunnel has a second guard, for the tunnel itself, with `needs_allow` false. Policy does not
revoke that one, since each request on the tunnel gets its own decision. The loss of a pod or of a trusted root does.

A connection with no tunnel or link has no guard. The node table polices it, and unproxied/cut.py cuts it.
"""

from collections.abc import Callable, Iterator, Set
from types import TracebackType
from typing import Self

import trio
from cryptography import x509

from kernel.inet import Address
from policy.flow import Direction, Flow


class ConnectionGuard:
    """Stops one connection or tunnel when its authorizer revokes it. Get one from `Authorizer.new_guard`.

    As a context manager, it cancels the block if it is revoked, and is released when the block ends. If the block has
    called `on_revoke`, the guard outlives the block, and lasts until `release`.
    """

    __slots__ = (
        *("_index", "_outlives_block", "_scope", "_stop"),
        *("dialling", "ended", "established", "flow", "needs_allow", "peer_root", "source_port"),
    )

    def __init__(self, watches: "GuardIndex", flow: Flow, source_port: int, needs_allow: bool) -> None:
        self._index = watches
        self._outlives_block = False
        self._stop: Callable[[], None] = _do_nothing
        self.flow = flow  # as it was when it was decided
        self.source_port = source_port
        self.needs_allow = needs_allow  # whether a denial revokes it
        self.peer_root: x509.Certificate | None = None
        self.dialling = False  # the sender is waiting for a tunnel, through its dial and its TLS handshake
        self.established = False  # the applications' connection is open
        self.ended = False  # whether it has been revoked
        self._index.add(self)

    def __enter__(self) -> Self:
        self._scope = trio.CancelScope().__enter__()
        self._stop = self._scope.cancel
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        scope = self._scope
        del self._scope
        if not self._outlives_block:
            self.release()
        return bool(scope.__exit__(kind, error, traceback))

    @property
    def is_carrying(self) -> bool:
        """Whether an application's connection is open under this guard."""
        return self.established

    def start_dialling(self) -> None:
        """Note that the sender is waiting for a tunnel. Meanwhile, un-enrolling either pod also revokes the guard."""
        self.dialling = True

    def finish_dialling(self) -> None:
        self.dialling = False

    def depend_on_root(self, root: x509.Certificate) -> None:
        """Note which root vouched for the peer, so that the guard is revoked if that root stops being trusted."""
        self.peer_root = root

    def mark_established(self) -> None:
        """Note that the connection is open, so that revoking the guard is logged as a cut."""
        self.established = True

    def note_review(self) -> None:
        """Called when a change may have affected the flow, and it may still go on."""

    def note_cut(self, log_line: Callable[[int], None], *, pod_gone: bool) -> None:
        """Called just before a review revokes the guard. `log_line` logs the cut, given the client's port."""
        if self.established:
            log_line(self.source_port)

    def on_revoke(self, end: Callable[[], None]) -> None:
        """Make `end` the way to stop the connection. If the guard has been revoked already, `end` is called at once."""
        self._stop, self._outlives_block = end, True
        if self.ended:
            end()

    def revoke(self) -> None:
        """Stop the connection: call what `on_revoke` was given, or else cancel the `with` block."""
        self.ended = True
        self._stop()

    def release(self) -> None:
        """Stop guarding, because the connection is over."""
        self._index.discard(self)
        self._stop = _do_nothing  # breaks the reference cycle with the tunnel or stream


class GuardIndex:
    """One pod's guards in one direction.

    They are indexed by the peer's address, so that a change to one peer costs nothing for connections with the others.
    """

    def __init__(self, direction: Direction) -> None:
        self._direction = direction
        self._by_peer: dict[Address, set[ConnectionGuard]] = {}

    def add(self, watch: ConnectionGuard) -> None:
        self._by_peer.setdefault(watch.flow.peer(self._direction).address, set()).add(watch)

    def discard(self, watch: ConnectionGuard) -> None:
        address = watch.flow.peer(self._direction).address
        guards = self._by_peer.get(address)
        if guards:
            guards.discard(watch)
            if not guards:
                del self._by_peer[address]

    def is_empty(self) -> bool:
        return not self._by_peer

    def active(self, peers: Set[Address] | None = None) -> Iterator[ConnectionGuard]:
        """The guards that have not been revoked, with these peers or with any. The caller may revoke as it iterates."""
        addresses = self._by_peer.keys() if peers is None else self._by_peer.keys() & peers
        guards = [guard for address in addresses for guard in self._by_peer[address]]
        return (guard for guard in guards if not guard.ended)


def _do_nothing() -> None:
    pass
