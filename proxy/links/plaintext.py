"""Leaving a pod's connections that have no tunnel to the relay process, so that they outlive the agent too."""

from collections.abc import Callable
from contextlib import closing

from kernel.inet import address_from, text_of
from policy.flow import Direction, Flow
from policy.ports import Protocol
from proxy.connection_log import LoggedDecision
from proxy.fairness import PodBudget
from proxy.links import messages
from proxy.links.service import RelayService
from proxy.links.worker import RelayWorker
from proxy.meter import TrafficCounter, pair_labels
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

    def join(self, application: Socket, endpoint: Socket, decision: LoggedDecision) -> None:
        """Give the relay both sockets. If it has been lost, they are reset."""
        with closing(application.unwrapped()) as near, closing(endpoint.unwrapped()) as far:
            if worker := self._service.worker_for(self._pod):
                own, peer = (text_of(end.address) for end in (decision.flow.source, decision.flow.destination))
                number = worker.free_link_id()
                self._keep_books(worker, number, decision.pair)
                worker.send(messages.Join(number, messages.Terms(self._pod, own, peer)), [near.fileno(), far.fileno()])

    def adopt(self, worker: RelayWorker, listed: messages.Listed) -> None:
        terms, cluster = listed.terms, self._context.cluster
        source, destination = (cluster.endpoint(address_from(address)) for address in (terms.address, terms.peer))
        labels = pair_labels(Flow(source, destination, Protocol.TCP, 0), Direction.EGRESS)
        self._keep_books(worker, listed.link, self._context.meter.pairs[labels])

    def reset(self) -> None:
        for worker, number in self.live:
            worker.send(messages.Reset(number, spare_complete=False))

    def _keep_books(self, worker: RelayWorker, number: int, counter: TrafficCounter) -> None:
        def handle(report: messages.LinkEvent) -> None:
            assert isinstance(report, messages.Report)
            counter.sent += report.tally.sent
            counter.received += report.tally.received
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
