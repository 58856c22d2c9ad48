"""One pod's decisions in one direction: taken, logged, and kept for as long as their connections last."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio
from cryptography import x509
from msgspec.structs import replace

from policy.decide import Answer, decide, is_silent
from policy.flow import Direction, Flow
from policy.objects import Pod
from proxy import limits
from proxy.capture.hold import HeldSyn
from proxy.capture.marks import Mark
from proxy.connection_log import log_connection, log_cut
from proxy.frames import Outcome
from proxy.view import View


class Watch:
    """Work on a flow, which is cancelled when the cluster no longer bears it out."""

    def __init__(self, flow: Flow, source_port: int, needs_allow: bool) -> None:
        self.flow = flow
        self.source_port = source_port
        self.needs_allow = needs_allow
        self.peer_root: x509.Certificate | None = None
        self.dialling = False
        self.established = False
        self.scope = trio.CancelScope()

    async def establish(self) -> None:
        """Commit to the connection, unless a review has cancelled it since this task was last woken."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self.established = True


class Judge:
    def __init__(self, view: View, pod: Pod, direction: Direction) -> None:
        self._view = view
        self._pod = pod
        self._direction = direction
        self._watches: set[Watch] = set()
        self._silenced: dict[object, float] = {}

    def is_own(self, flow: Flow) -> bool:
        """Whether this pod still owns its address. If not, it has no say and no identity."""
        pod = flow.subject(self._direction).pod
        return pod is not None and pod.instance == self._pod.instance

    def decide(self, flow: Flow) -> Answer:
        return decide(self._view.cluster, flow, self._direction, observe=self._view.observing)

    def log(self, flow: Flow, source_port: int, answer: Answer, outcome: Outcome | str, **more: object) -> None:
        if outcome is not Outcome.SILENT or self.is_first_silence(flow, source_port):
            name = outcome.name.lower() if isinstance(outcome, Outcome) else outcome
            log_connection(self._view, flow, source_port, self._direction, answer, name, **more)

    def deny(self, flow: Flow, source_port: int, denial: Answer) -> Outcome:
        outcome = Outcome.SILENT if is_silent(denial, flow, self._direction) else Outcome.REFUSED
        self.log(flow, source_port, denial, outcome)
        return outcome

    def settle_at_syn(self, syn: HeldSyn, flow: Flow, answer: Answer) -> None:
        """Deny a connection, or let it go its way with no proxy."""
        if answer.allowed:
            self.log(flow, syn.ends.source_port, answer, "direct")
            syn.release(Mark.DIRECT)
        elif self.deny(flow, syn.ends.source_port, answer) is Outcome.REFUSED:
            syn.release(Mark.REFUSE)

    def is_first_silence(self, flow: Flow, source_port: int) -> bool:
        """False for the retransmissions of a SYN that went unanswered."""
        key = flow.peer(self._direction).address, source_port, flow.port
        now = trio.current_time()
        if self._silenced.get(key, now) > now:
            return False
        self._silenced[key] = now + limits.SYN_LIFETIME
        if len(self._silenced) > limits.MOST_REMEMBERED_DENIALS:
            del self._silenced[next(iter(self._silenced))]
        return True

    @contextmanager
    def watch(self, flow: Flow, source_port: int, *, needs_allow: bool) -> Iterator[Watch]:
        """Enter this with no await since the flow was looked up, or a change could fall in between."""
        watch = Watch(flow, source_port, needs_allow)
        self._watches.add(watch)
        try:
            with watch.scope:
                yield watch
        finally:
            self._watches.remove(watch)

    def review(self) -> None:
        """Decide everything again, after a change in the cluster."""
        for watch in self._watches:
            if not watch.scope.cancel_called and not self._still_stands(watch):
                watch.scope.cancel()

    def end_untrusted(self, trusts: Callable[[x509.Certificate], bool]) -> None:
        for watch in self._watches:
            if watch.peer_root and not trusts(watch.peer_root) and not watch.scope.cancel_called:
                log_cut(watch.flow, watch.source_port, self._direction, "the peer's root is no longer trusted")
                watch.scope.cancel()

    def _still_stands(self, watch: Watch) -> bool:
        then = watch.flow
        source, destination = (self._view.cluster.endpoint(end.address) for end in (then.source, then.destination))
        if not (source.has_owner_of(then.source) and destination.has_owner_of(then.destination)):
            if watch.established:
                log_cut(then, watch.source_port, self._direction, "an end's pod is gone")
            return False
        if not watch.needs_allow:
            return True
        now = replace(then, source=source, destination=destination)
        answer = self.decide(now)
        if watch.established and not answer.allowed:
            self.log(now, watch.source_port, answer, "cut")
        # A connection outlives an un-enrolment. A sender that has yet to get through starts over, without a tunnel.
        return answer.allowed and (not watch.dialling or (source.enrolled and destination.enrolled))
