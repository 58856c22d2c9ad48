"""Picking the endpoint for one pod's connection to a Service or a host port.

The proxy picks in place of kube-proxy, for two reasons. A tunnel must know which pod to expect at its far end. And
kube-proxy would pick only once for each tunnel, so reusing tunnels would defeat its balancing.
"""

import random

import trio

from kernel.inet import Address, FourTuple, address_from
from policy.backends import EligibleEndpoint, eligible
from policy.frontend_decision import Dialled, decide_frontend
from policy.frontends import PodTarget, ServiceTarget, Target
from policy.objects import Node, Ref
from policy.ports import Protocol
from proxy.handover_state import Affinity
from proxy.node_context import NodeContext


class Balancer:
    """Picks endpoints at random for one pod, and keeps its session affinities."""

    def __init__(self, view: NodeContext) -> None:
        self._context = view
        # By the address and port that were dialled. A list is empty if the pick is left to the node.
        self._choices: dict[tuple[Address, int], list[EligibleEndpoint]] = {}
        # By Service, port name and IP version: the endpoint, and when the affinity expires.
        self._affinities: dict[tuple[Ref, str, int], tuple[EligibleEndpoint, float]] = {}

    def forget(self) -> None:
        """Drop the cached endpoints and the expired affinities. Call this after a change in the cluster."""
        self._choices.clear()
        if self._affinities:
            now = trio.current_time()
            self._affinities = {key: entry for key, entry in self._affinities.items() if entry[1] > now}

    def affinities(self) -> list[Affinity]:
        """The session affinities, in the form that `restore` takes after a hand-over."""
        now = trio.current_time()
        return [
            Affinity(service.namespace, service.name, port_name, str(choice.address), choice.port, until - now)
            for (service, port_name, _), (choice, until) in self._affinities.items()
        ]

    def restore(self, affinities: list[Affinity]) -> None:
        for affinity in affinities:
            choice = EligibleEndpoint(address_from(affinity.address), affinity.port)
            key = Ref("Service", affinity.namespace, affinity.service), affinity.port_name, choice.address.version
            self._affinities[key] = choice, trio.current_time() + affinity.seconds_left

    def route(self, ends: FourTuple) -> FourTuple | None:
        """Return `ends` with the real destination, which is a picked endpoint if a Service or host port was dialled.

        Returns None if no tunnel can be involved, as for a Service with no enrolled endpoint. The node then handles
        the connection as it would without Watchword.
        """
        cluster = self._context.cluster
        dialled = cluster.endpoint(ends.destination)
        # A Service cannot take over a pod's address or a federated one by listing it as an external address.
        target = None if dialled.pod or dialled.federated else cluster.frontends.target(dialled, ends.destination_port)
        if target is None:
            return ends if dialled.pod or dialled.unowned or dialled.claimed_by or dialled.federated else None
        key = ends.destination, ends.destination_port
        if key not in self._choices:
            choices = self._eligible(target, ends)
            owners = (cluster.endpoint(choice.address) for choice in choices)
            may_need_mtls = any(
                owner.enrolled or owner.ambient or owner.unowned or owner.claimed_by or owner.federated
                for owner in owners
            )
            self._choices[key] = choices if may_need_mtls or self._is_mixed(ends) else []
        if not self._choices[key]:
            return None
        address, port = self._pick(target, self._choices[key])
        return ends._replace(destination=address, destination_port=port)

    def random_choices(self, ends: FourTuple) -> list[EligibleEndpoint]:
        """After `route`, the endpoints among which it has picked at random. There are none under session affinity."""
        cluster = self._context.cluster
        target = cluster.frontends.target(cluster.endpoint(ends.destination), ends.destination_port)
        has_affinity = isinstance(target, ServiceTarget) and target.service.affinity_seconds
        return [] if has_affinity else self._choices.get((ends.destination, ends.destination_port), [])

    def _is_mixed(self, ends: FourTuple) -> bool:
        """Whether a pod table would deny the whole frontend, because policy allows only some of its endpoints."""
        if ends.source not in self._context.with_pod_tables:
            return False
        cluster, dialled = self._context.cluster, Dialled(ends.destination, Protocol.TCP, ends.destination_port)
        source = cluster.endpoint(ends.source)
        decision = decide_frontend(cluster, source, dialled) if source.pod else None
        return decision is not None and decision.mixed

    def _eligible(self, target: Target, ends: FourTuple) -> list[EligibleEndpoint]:
        version, cluster = ends.destination.version, self._context.cluster
        if isinstance(target, PodTarget):
            return [
                EligibleEndpoint(address, target.port) for address in target.pod.addresses if address.version == version
            ]
        service = target.service
        sources = service.balancer_sources if ends.destination in service.balancer_addresses else None
        if sources is not None and ends.source not in sources:
            return []
        node = cluster.get(Node, "", self._context.node) or Node(Ref("Node", "", self._context.node), {}, (), ())
        # The external traffic policy does not apply to pods, even at an external address.
        local = service.internally_local and not target.external
        return eligible(cluster.slices_of(service.ref), target.port, version, node, local=local)

    def _pick(self, target: Target, choices: list[EligibleEndpoint]) -> EligibleEndpoint:
        choice = random.choice(choices)
        if isinstance(target, ServiceTarget) and target.service.affinity_seconds:
            key, now = (target.service.ref, target.port.name, choice.address.version), trio.current_time()
            earlier, until = self._affinities.get(key, (choice, now))
            choice = earlier if until > now and earlier in choices else choice
            self._affinities[key] = choice, now + target.service.affinity_seconds
        return choice
