"""The server of the agent's Unix socket. protocol.py defines the requests."""

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import trio

from policy.objects import Ref
from proxy.node import NodeProxy
from watchword.agent.attachments import Attachment, Attachments
from watchword.agent.claimer import AddressClaimer
from watchword.agent.discovery import SET_NETNS_DIRECTORY, with_visible_namespace
from watchword.agent.health import HealthCheck
from watchword.agent.protocol import Add, Check, Delete, Examine, Leave, PodStatus, Reload, Reply, Request, Status
from watchword.agent.reconciler import Reconciler
from watchword.errors import WatchwordError
from watchword.observability.condition import HealthIssue
from watchword.sources.source import Source

_MAX_REQUEST_BYTES = 65536
_REQUEST_TIMEOUT = 10
# How long an `Add` waits for its Pod object. After the error, the runtime tears the sandbox down and tries again.
_POD_TIMEOUT = 30


class ControlServer:
    """Answers one request on each connection. Run it only while this agent is in charge.

    `leave` takes the agent off the node, and `is_leaving` says whether that has begun, for whatever cause. If it is
    not given, only a call of this server's own `leave` counts. `test_new_pod` gives a pod a pod table if it needs one.
    `note_add` is told when a pod is admitted, and when one is refused for a cause that would hold for any pod.
    """

    def __init__(
        self,
        source: Source,
        attachments: Attachments,
        enforcer: Reconciler,
        proxy: NodeProxy,
        examiner: HealthCheck,
        leave: Callable[[], Awaitable[None]],
        is_leaving: Callable[[], bool] | None = None,
        claimer: AddressClaimer | None = None,
        test_new_pod: Callable[[Attachment], Awaitable[None]] | None = None,
        netns_directory: Path | None = None,
        note_add: Callable[[HealthIssue | None], None] = lambda _: None,
    ) -> None:
        self._claimer = claimer
        self._test_new_pod = test_new_pod
        self._source = source
        self._attachments = attachments
        self._reconciler = enforcer
        self._proxy = proxy
        self._health = examiner
        self._leave = leave
        self._netns_directory = netns_directory
        self._note_add = note_add
        self._leave_called = False
        self._is_leaving = is_leaving or (lambda: self._leave_called)

    async def leave(self) -> None:
        self._leave_called = True
        await self._leave()

    async def serve(self, path: Path) -> None:
        listener = trio.socket.socket(socket.AF_UNIX)
        await trio.Path(path).unlink(missing_ok=True)
        await listener.bind(str(path))
        await trio.Path(path).chmod(0o600)
        listener.listen(socket.SOMAXCONN)
        await trio.serve_listeners(self._handle_connection, [trio.SocketListener(listener)])

    async def _handle_connection(self, stream: trio.SocketStream) -> None:
        with suppress(trio.BrokenResourceError, trio.TooSlowError):
            try:
                reply = await self._answer(await _read_request(stream))
            except (WatchwordError, OSError) as error:
                reply = Reply(error=str(error))
            await stream.send_all(msgspec.json.encode(reply) + b"\n")

    async def _answer(self, request: Request) -> Reply:
        if self._is_leaving() and not isinstance(request, Leave):
            # The runtime may call the CNI plugin for a moment after it is unchained. That must not fail any pod.
            return Reply() if isinstance(request, Add | Delete | Check) else Reply("the agent has left the node")
        match request:
            case Leave():
                await self.leave()
                return Reply()
            case Check(namespace, name, uid):
                ref = Ref("Pod", namespace, name)
                known = any(
                    attachment.ref == ref
                    and uid in ("", attachment.request.uid)
                    and self._reconciler.pod_of(attachment)
                    for attachment in self._attachments
                )
                return Reply(self._proxy.failures.get(ref) if known else f"pod {ref} is not covered by this agent")
            case Add():
                await self._add(self._locate(request))
                self._note_add(HealthIssue(self._reconciler.fault) if self._reconciler.fault else None)
                return Reply(self._reconciler.fault)
            case Delete(sandbox):
                for attachment in [each for each in self._attachments if each.request.sandbox == sandbox]:
                    await self._proxy.flush(attachment.namespace)
                self._attachments.remove(sandbox)
                await self._reconciler.enforce()
                return Reply()  # never an error, which would keep the pod from being deleted
            case Reload():
                await self._source.reload()
                await self._reconciler.enforce()
                return Reply(self._first_problem())
            case Status():
                if self._proxy.service:
                    await self._proxy.service.sync()
                addresses = await self._claimer.find() if self._claimer else None
                claim = None if addresses is None else tuple(map(str, addresses))
                return Reply(self._first_problem(), self._captured_pods(), self._proxy.relay.name, claim=claim)
            case Examine():
                await self._health.plaintext.count()
                return Reply(condition=self._health.condition())

    def _locate(self, request: Add) -> Add:
        located = with_visible_namespace(request, self._netns_directory)
        if located is None:
            problem = f"the agent cannot see the network namespace {request.netns}, which the runtime gave for a pod"
            self._note_add(HealthIssue(problem, SET_NETNS_DIRECTORY))
            raise WatchwordError(f"{problem}; {SET_NETNS_DIRECTORY}")
        return located

    async def _add(self, request: Add) -> None:
        """Return once the node table and capture cover the pod. Its containers start only after the reply."""
        try:
            attachment = self._attachments.add(request)
        except (WatchwordError, OSError) as error:  # as with a CNI that gives pods no veth pair
            self._note_add(HealthIssue(str(error)))
            raise
        with trio.move_on_after(_POD_TIMEOUT) as wait:
            await self._reconciler.enforce()
            while not self._is_known(attachment):
                await self._reconciler.wait_for_pass()
            # The pod may have become known in a pass that has yet to write the table.
            await self._reconciler.enforce()
            if self._test_new_pod:
                await self._test_new_pod(attachment)
        if wait.cancelled_caught and self._is_known(attachment):
            raise WatchwordError(f"pod {attachment.ref} is not covered after {_POD_TIMEOUT} s, as the agent is behind")
        if wait.cancelled_caught:
            raise WatchwordError(f"pod {attachment.ref} with UID {request.uid} is not known to run on this node")
        if reason := self._proxy.failures.get(attachment.ref):
            raise WatchwordError(f"pod {attachment.ref} could not be captured: {reason}")
        if reason := self._reconciler.pod_tables.failures.get(attachment.ref):
            problem = f"the table of pod {attachment.ref} could not be written: {reason}"
            self._note_add(HealthIssue(problem))
            raise WatchwordError(problem)

    def _is_known(self, attachment: Attachment) -> bool:
        """Whether the agent has the Pod, and its Namespace and ServiceAccount if the source is sure to send them."""
        pod = self._reconciler.pod_of(attachment)
        return pod is not None and (not self._source.complete or self._reconciler.knows_enrolment_of(pod))

    def _first_problem(self) -> str | None:
        failures = (f"pod {ref} could not be captured: {reason}" for ref, reason in self._proxy.failures.items())
        return self._reconciler.fault or next(failures, None)

    def _captured_pods(self) -> tuple[PodStatus, ...]:
        return tuple(
            PodStatus(
                str(pod_proxy.pod.ref),
                pod_proxy.draining,
                pod_proxy.capture.plaintext_connections(),
                *pod_proxy.tunnels.traffic(),
            )
            for pod_proxy in self._proxy.workloads.values()
            if pod_proxy.capture.rules
        )


async def _read_request(stream: trio.SocketStream) -> Request:
    line = b""
    with trio.fail_after(_REQUEST_TIMEOUT):
        while b"\n" not in line:
            more = await stream.receive_some(_MAX_REQUEST_BYTES - len(line) or 1)
            if not more:
                break
            line += more
            if len(line) > _MAX_REQUEST_BYTES:
                raise WatchwordError(f"a request is at most {_MAX_REQUEST_BYTES} bytes")
    try:
        request: Request = msgspec.json.decode(line, type=Request)
    except (ValueError, RecursionError) as error:
        raise WatchwordError(f"the request is malformed: {error}") from None
    return request
