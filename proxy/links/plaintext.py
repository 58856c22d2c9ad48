"""Leaving a pod's connections that have no tunnel to the relay process, so that they outlive the agent too."""

from collections.abc import Callable
from contextlib import closing

from msgspec.structs import replace

from kernel.inet import FourTuple, address_from, host_and_port, text_of
from policy.flow import Direction, Flow
from policy.ports import Protocol
from proxy.connection_log import LoggedDecision, log_end, service_at
from proxy.fairness import PodBudget
from proxy.links import messages
from proxy.links.link import usage_of
from proxy.links.service import RelayService
from proxy.links.worker import RelayWorker
from proxy.meter import pair_labels
from proxy.node_context import NodeContext
from proxy.sockets import Socket

_DESCRIPTORS = 2


class RelayedPlaintext:
    """Counts one pod's plaintext connections in the relay. They need no guard, since the node table polices them."""

    def __init__(
        self, service: RelayService, context: NodeContext, pod: int, budget: PodBudget, on_end: Callable[[], object]
    ) -> None:
        self._service = service
        self._context = context
        self._pod = pod
        self._budget = budget
        self._on_end = on_end
        self.live: set[tuple[RelayWorker, int]] = set()

    def join(self, application: Socket, endpoint: Socket, decision: LoggedDecision, dialled: FourTuple) -> None:
        """Give the relay both sockets. If it has been lost, they are reset."""
        with closing(application.unwrapped()) as near, closing(endpoint.unwrapped()) as far:
            if worker := self._service.worker_for(self._pod):
                own, peer = (text_of(end.address) for end in (decision.flow.source, decision.flow.destination))
                number = worker.free_link_id()
                self._keep_books(worker, number, decision.flow)
                frontend = host_and_port(dialled.destination, dialled.destination_port)
                details = messages.Details(decision.flow.port, dialled.source_port, frontend)
                command = messages.Join(number, messages.Terms(self._pod, own, peer), details)
                worker.send(command, [near.fileno(), far.fileno()])

    def adopt(self, worker: RelayWorker, listed: messages.Listed) -> None:
        terms, cluster = listed.terms, self._context.cluster
        source, destination = (cluster.endpoint(address_from(address)) for address in (terms.address, terms.peer))
        self._keep_books(worker, listed.link, Flow(source, destination, Protocol.TCP, 0))

    def reset(self) -> None:
        for worker, number in self.live:
            worker.send(messages.Reset(number, spare_complete=False))

    def _keep_books(self, worker: RelayWorker, number: int, flow: Flow) -> None:
        counter = self._context.meter.pairs[pair_labels(flow, Direction.EGRESS)]

        def handle(report: messages.LinkEvent) -> None:
            assert isinstance(report, messages.Report)
            counter.sent += report.tally.sent
            counter.received += report.tally.received
            for ending in report.tally.endings:
                service = ending.dialled and service_at(self._context.cluster, ending.dialled)
                usage = usage_of(ending, ending.source_port, service)
                log_end(replace(flow, port=ending.port), Direction.EGRESS, usage)
            if report.status.ended:
                del worker.links[number]
                self.live.remove((worker, number))
                self._count(-1)
                self._on_end()

        worker.links[number] = handle
        self.live.add((worker, number))
        self._count(1)

    def _count(self, connections: int) -> None:
        self._budget.count(connections)
        self._budget.commons.budget.promised += _DESCRIPTORS * connections
