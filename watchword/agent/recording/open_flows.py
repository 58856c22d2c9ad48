"""Listing the flows that have a connection open. A database pool may open none for weeks, and still be in use."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain
from typing import NamedTuple

import trio

from kernel.conntrack import Conntrack, ConntrackEntry, TcpState
from kernel.inet import Address
from kernel.routing import local_addresses
from policy.ambient import is_link
from policy.federation import HBONE_PORT
from policy.flow import Direction, Flow
from policy.frontend_decision import Dialled
from policy.nftables.hooks import CUT_LABEL
from policy.nftables.syntax import PROTOCOLS_BY_NUMBER
from proxy.capture.dial import is_tunnel_port
from proxy.flow_counter import FlowCounter
from proxy.node_context import NodeContext
from proxy.pod_proxy import PodProxy
from proxy.pod_tables.flows import list_flows
from proxy.pod_tables.table import PodTable
from proxy.unproxied.allowed import FlowRoute, allowed_counter
from proxy.unproxied.routes import flow_behind, route_via

_MAX_FLOWS_PER_POD = 1024  # in each direction
_FLOWS_PER_TURN = 100


class _Tracked(NamedTuple):
    """The tracked connections that differ only in their source port."""

    direction: Direction
    client: Address
    server: Address
    protocol: int
    port: int
    dialled: tuple[Address, int]
    may_be_tunnel: bool


async def list_open_flows(
    context: NodeContext, proxies: Iterable[PodProxy], tables: Iterable[PodTable]
) -> list[FlowCounter]:
    """A counter at zero for each open flow of the node's pods. Raises OSError if the node's cannot be listed."""
    carried = [(flow, direction, FlowRoute(True)) for proxy in proxies for flow, direction in proxy.carried_flows()]
    pods = (pod for pod in context.cluster.pods_on(context.node) if not pod.host_network)
    addresses = {address for pod in pods for address in pod.addresses} - context.with_pod_tables
    tracked = await trio.to_thread.run_sync(_tracked_on_node, addresses, abandon_on_cancel=True) if addresses else []
    for table in tables:
        with suppress(OSError):  # the pod has just gone
            tracked += await _tracked_in_pod(context, table)

    counters = []
    unproxied = (found for flow in tracked if (found := _unproxied(context, flow)))
    for number, (flow, direction, route) in enumerate(chain(carried, unproxied)):
        if number % _FLOWS_PER_TURN == 0:
            await context.background_pause.wait()
        if counter := allowed_counter(context, flow, direction, "open", route):
            counters.append(counter)
    return counters


def _tracked_on_node(addresses: Collection[Address]) -> list[_Tracked]:
    """Blocks."""
    found: dict[tuple[Address, Direction], set[_Tracked]] = {}
    own = local_addresses()
    with closing(Conntrack()) as conntrack:
        for entry in conntrack.entries(addresses):
            if _is_open(entry) and entry.original.source not in own:
                for subject, tracked in _ends_of(entry):
                    flows = found.setdefault((subject, tracked.direction), set()) if subject in addresses else None
                    if flows is not None and len(flows) < _MAX_FLOWS_PER_POD:
                        flows.add(tracked)
    return list(chain.from_iterable(found.values()))


def _ends_of(entry: ConntrackEntry) -> Iterator[tuple[Address, _Tracked]]:
    first, client, server = entry.original, entry.original.source, entry.reply.source
    dialled, is_odd = (first.destination, first.destination_port), is_tunnel_port(first.source_port)
    for subject, direction in ((client, Direction.EGRESS), (server, Direction.INGRESS)):
        yield subject, _Tracked(direction, client, server, entry.protocol, entry.reply.source_port, dialled, is_odd)


async def _tracked_in_pod(context: NodeContext, table: PodTable) -> list[_Tracked]:
    found: dict[Direction, set[_Tracked]] = {direction: set() for direction in Direction}
    own_node = table.inputs.own_node if table.inputs else ()
    for flow in await list_flows(context, table.sandbox):
        from_node = flow.direction is Direction.INGRESS and flow.peer in own_node
        is_open = flow.entry is None or _is_open(flow.entry)
        if is_open and not (flow.is_tunnel or from_node) and len(found[flow.direction]) < _MAX_FLOWS_PER_POD:
            pod, port = table.sandbox.address_like(flow.peer), flow.ends.destination_port
            client, server = (flow.peer, pod) if flow.direction is Direction.INGRESS else (pod, flow.peer)
            tracked = _Tracked(flow.direction, client, server, flow.protocol, port, (server, port), False)
            found[flow.direction].add(tracked)
    return list(chain.from_iterable(found.values()))


def _is_open(entry: ConntrackEntry) -> bool:
    return entry.has_reply and entry.tcp_state in (None, TcpState.ESTABLISHED) and not entry.has_label(CUT_LABEL)


def _unproxied(context: NodeContext, tracked: _Tracked) -> tuple[Flow, Direction, FlowRoute] | None:
    """None for a tunnel or a link, which may well be idle."""
    cluster, protocol = context.cluster, PROTOCOLS_BY_NUMBER.get(tracked.protocol)
    flow = Flow.new(cluster.endpoint(tracked.client), cluster.endpoint(tracked.server), protocol, tracked.port)
    is_hbone = is_link(cluster, flow) or (flow.port == HBONE_PORT and flow.peer(tracked.direction).federated)
    if is_hbone or (flow.mtls and tracked.may_be_tunnel):
        return None
    route = FlowRoute()
    if protocol and flow.source.pod and tracked.direction is Direction.EGRESS:
        dialled = Dialled(tracked.dialled[0], protocol, tracked.dialled[1])
        if tracked.dialled != (tracked.server, tracked.port):
            route = route_via(cluster, dialled)
        elif tracked.client in context.with_pod_tables and (behind := flow_behind(cluster, flow.source, dialled)):
            flow, route = behind, route_via(cluster, dialled)
        elif flow.source.enrolled and flow.destination.pod:  # the proxy may have picked it for a Service
            route = FlowRoute(translated=True)
        flow = cluster.with_learnt_names(flow, is_open=True)
    return flow.in_plaintext(), tracked.direction, route
