"""Deciding some open flows again, and cutting the denied ones. cut.py has the rules, and says which flows."""

import errno
import functools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable

import structlog
from msgspec.structs import replace

from kernel import nftables
from kernel.conntrack import Conntrack, ConntrackEntry, TcpState
from kernel.inet import Address, FourTuple
from kernel.netns import NetworkNamespace
from kernel.sockdiag import SocketStatus
from policy.addresses import AddressSet
from policy.ambient import decide_link, is_link
from policy.decide import Answer, decide
from policy.federated_egress import may_reach
from policy.federation import HBONE_PORT
from policy.flow import Direction, Flow
from policy.nftables.hooks import CUT_LABEL, blocked_set
from policy.nftables.kubelet import NOT_KUBELET_LABEL
from policy.nftables.layout import TABLE
from policy.nftables.syntax import PROTOCOLS_BY_NUMBER
from policy.ports import Protocol
from proxy.capture import ztunnel
from proxy.capture.marks import Mark
from proxy.connection_log import LoggedDecision, log_cut
from proxy.node_context import NodeContext
from proxy.sandbox import Sandbox
from proxy.unproxied.sockets import local_ends, namespaces_by_address, open_sockets, read_sockets, socket_marks

log = structlog.get_logger()


class CutBatch:
    """Decides some flows again. It caches what it looks up, so `finish` it before the cluster changes."""

    def __init__(
        self,
        context: NodeContext,
        sandboxes: Collection[Sandbox],
        conntrack: Conntrack,
        node_addresses: Container[Address],
        was_unproven: Iterable[Address] = (),
    ) -> None:
        self._context = context
        self._node_addresses = node_addresses
        self._unproven = {*context.unproven, *was_unproven}
        self._conntrack = conntrack
        self._sandboxes = sandboxes
        self._endpoint = functools.cache(context.cluster.endpoint)
        self._to_block: set[FourTuple] = set()
        self._to_end: list[ConntrackEntry] = []
        self._closed_and_denied: list[ConntrackEntry] = []
        self._allowed: set[object] = set()  # each look-up is a flow of its own, so most UDP flows are alike
        self._allowed_closed: set[object] = set()  # and so are most of the connections that have closed

    def review(self, entry: ConntrackEntry) -> None:
        """Decide a tracked flow again, and cut it if it is denied."""
        looks_closed = entry.tcp_state in (TcpState.TIME_WAIT, TcpState.CLOSED)
        if entry.without_client_port() in (self._allowed_closed if looks_closed else self._allowed):
            return
        # The source of the replies is the true server, after any Service's DNAT.
        source, destination = map(self._endpoint, (entry.original.source, entry.reply.source))
        if entry.has_label(NOT_KUBELET_LABEL):
            source = self._context.own_node(source.address.version)
        elif source.address in self._node_addresses:
            return  # a node may always reach its own pods
        flow = Flow.new(source, destination, PROTOCOLS_BY_NUMBER.get(entry.protocol), entry.reply.source_port)
        flow = self._context.cluster.with_learnt_names(flow, is_open=True)
        (self._review_closed if looks_closed else self._review_live)(entry, flow)

    def end(self, entry: ConntrackEntry) -> None:
        """End a tracked flow whatever policy says."""
        self._destroy_sockets(entry)
        self._to_end.append(entry)

    def finish(self) -> None:
        """Block the connections that may still have a socket, and only then delete the entries that they depend on."""
        is_blocked = _block(self._to_block)
        for entry in self._to_end:
            self._conntrack.delete(entry)
        for entry in self._closed_and_denied:
            if is_blocked:  # this is better than a label, which would also refuse the client's next SYN
                self._conntrack.delete(entry)
            else:
                self._conntrack.label_or_delete(entry, CUT_LABEL)

    def _review_closed(self, entry: ConntrackEntry, flow: Flow) -> None:
        """Decide a flow that conntrack takes for closed, as it also does after a reset that no socket has received."""
        may_be_link = is_link(self._context.cluster, flow) or _may_be_federated_link(flow)
        may_bypass = flow.mtls and self._has_unproven_end(flow)
        if not (may_be_link or may_bypass or self._denial(flow.in_plaintext())):
            self._allowed_closed.add(entry.without_client_port())
        elif any(sockets.find(ends) for sockets, ends in local_ends(entry, self._namespaces)):
            self._review_live(entry, flow)
        elif entry.tcp_state == TcpState.CLOSED and not may_be_link and self._may_hide_socket(entry):
            self._to_block.update((entry.original, entry.reply))
            self._closed_and_denied.append(entry)

    def _review_live(self, entry: ConntrackEntry, flow: Flow) -> None:
        if self._is_hbone_link(entry, flow):
            self._review_hbone_link(entry, flow)
        elif is_link(self._context.cluster, flow):
            self._review_link_between_pods(entry, flow)
        elif entry.tcp_state == TcpState.SYN_SENT:
            self._review_handshake(entry, flow)
        elif flow.mtls and self._bypasses_capture(entry, flow):
            self._cut_bypass(entry, flow)
        else:
            self._review_open_flow(entry, flow)

    def _review_open_flow(self, entry: ConntrackEntry, flow: Flow) -> None:
        already_cut = entry.has_label(CUT_LABEL)
        # Decide it as plaintext first. It takes a socket lookup to recognise a tunnel, and only a denial needs that.
        flow = flow.in_plaintext()
        denial = self._denial(flow)
        if denial and not already_cut and self._is_tunnel(entry):
            flow = replace(flow, mtls=True)
            denial = self._denial(flow)
        if already_cut and not denial:
            self._conntrack.delete(entry)  # or a UDP sender that keeps its port would stay cut for ever
        elif denial and already_cut:
            self._block_if_hidden(entry, self._destroy_sockets(entry))  # blocking it may have failed before
        elif denial:
            had_socket = self._cut(entry)  # for each local end of a TCP connection, and so empty for other flows
            already_closed = bool(had_socket) and not any(had_socket)
            if not (flow.mtls or already_closed):  # the proxy logs the cut of a tunnel's connection
                LoggedDecision(self._context, flow, *denial, by="table").log(entry.original.source_port, "cut")
        elif flow.protocol is Protocol.UDP:  # for TCP, the socket's owner and state matter too
            self._allowed.add(entry.without_client_port())

    def _review_handshake(self, entry: ConntrackEntry, flow: Flow) -> None:
        """Forget a denied SYN. The table then decides its retransmission, and drops or refuses it as the step asks."""
        if entry.has_label(CUT_LABEL) or self._denial(flow):
            self._conntrack.delete(entry)
            # The handshake may have completed since the entry was listed.
            self._destroy_sockets(entry, spared=SocketStatus.SYN_SENT)

    def _bypasses_capture(self, entry: ConntrackEntry, flow: Flow) -> bool:
        return self._has_unproven_end(flow) and not self._is_tunnel(entry)

    def _has_unproven_end(self, flow: Flow) -> bool:
        return not self._unproven.isdisjoint((flow.source.address, flow.destination.address))

    def _cut_bypass(self, entry: ConntrackEntry, flow: Flow) -> None:
        if not entry.has_label(CUT_LABEL):
            self._cut(entry)
            direction = Direction.EGRESS if flow.source.address in self._unproven else Direction.INGRESS
            reason = "it is in plaintext, and the pod's capture is not proven"
            log_cut(replace(flow, mtls=False), entry.original.source_port, direction, reason)

    def _is_hbone_link(self, entry: ConntrackEntry, flow: Flow) -> bool:
        """Whether this is a proxy's HBONE link. Policy applies to the connections inside one, and not to its port."""
        if not _may_be_federated_link(flow):
            return False
        marks = socket_marks(entry, self._namespaces)
        if marks:
            return Mark.PROXY in marks
        # A link to a captured pod has no socket there while its SYN is held.
        return not self._context.captured.isdisjoint((flow.source.address, flow.destination.address))

    def _review_hbone_link(self, entry: ConntrackEntry, flow: Flow) -> None:
        """Cut a link to an address that the pod may not reach on any port, in case the pod has bypassed its proxy."""
        outgoing = self._context.is_local(flow.source) and not self._context.observing
        if outgoing and not may_reach(self._context.cluster, flow.source, flow.destination.address):
            self._cut(entry)

    def _review_link_between_pods(self, entry: ConntrackEntry, link: Flow) -> None:
        """Cut a link on which no connection is allowed, in case no proxy is at its end. A proxy logs its own cuts."""
        context = self._context
        local = (direction for direction in Direction if context.is_local(link.subject(direction)))
        if context.observing:
            return
        if direction := self._direction_with_no_proxy(entry, link):
            self._cut(entry)
            log_cut(link.in_plaintext(), entry.original.source_port, direction, ztunnel.NOT_A_LINK)
        elif not all(decide_link(context.cluster, link, each).allowed for each in local):
            self._cut(entry)

    def _direction_with_no_proxy(self, entry: ConntrackEntry, link: Flow) -> Direction | None:
        """The direction of a local enrolled pod whose own application has this end of a supposed link."""
        for direction in Direction:
            end = link.subject(direction)
            if end.enrolled and (namespace := self._namespaces.get(end.address)):
                with open_sockets(namespace) as sockets:
                    ends = entry.original if direction is Direction.EGRESS else entry.reply
                    if ztunnel.is_applications(sockets.find(ends)):
                        return direction
        return None

    def review_untracked(self) -> None:
        """Destroy the applications' denied sockets that conntrack does not have, or has the wrong way round.

        A node with no rules at all tracks nothing. Once it has rules again, it takes whichever end speaks first for
        the client.
        """
        entries = list(self._conntrack.entries())
        tracked_clients, tracked_servers = {entry.original for entry in entries}, {entry.reply for entry in entries}
        for sandbox in self._sandboxes:
            with open_sockets(sandbox.namespace) as sockets:
                for found in read_sockets(sockets, sandbox.addresses, sandbox.namespace.ephemeral_ports()):
                    ends = found.socket.ends
                    tracked = ends in (tracked_servers if found.is_server else tracked_clients)
                    if found.is_application and not tracked and not self._is_held(ends):
                        denial = self._untracked_denial(found.client_to_server)
                        if denial:
                            denial.log(found.client_to_server.source_port, "cut")
                            if not sockets.try_destroy(found.socket):
                                self._to_block.add(ends)

    def _is_held(self, ends: FourTuple) -> bool:
        """Whether a local socket's SYN was held. The proxy has then decided it, and the node may never see it."""
        cluster = self._context.cluster
        held = cluster.pod_networks, cluster.federation.networks, self._service_addresses
        return ends.source in self._context.captured and any(ends.destination in addresses for addresses in held)

    def _untracked_denial(self, ends: FourTuple) -> LoggedDecision | None:
        if ends.source in self._node_addresses or ends.source == ends.destination:
            return None
        source, destination = map(self._endpoint, (ends.source, ends.destination))
        flow = Flow.new(source, destination, Protocol.TCP, ends.destination_port)
        if is_link(self._context.cluster, flow):
            return None  # the proxy at its enrolled end decides what it carries
        flow = self._context.cluster.with_learnt_names(flow.in_plaintext(), is_open=True)
        denial = self._denial(flow)
        return LoggedDecision(self._context, flow, *denial, by="table") if denial else None

    def _denial(self, flow: Flow) -> tuple[Direction, Answer] | None:
        """The first direction in which this node denies the flow. Each node decides only for its own pods."""
        for direction in (Direction.EGRESS, Direction.INGRESS):
            if self._context.is_local(flow.subject(direction)) and not self._context.observing:
                answer = decide(self._context.cluster, flow, direction)
                if not answer.allowed:
                    return direction, answer
        return None

    def _cut(self, entry: ConntrackEntry) -> set[bool]:
        """Reset both applications and block the flow. Returns the same as `_destroy_sockets`.

        The socket must go before the label is set. The table answers a labelled packet with a reset to its sender
        alone, so a local application that sent in between would lose its socket, and nothing would reset the far one.
        """
        had_socket = self._destroy_sockets(entry)
        self._conntrack.label_or_delete(entry, CUT_LABEL)
        if entry.tcp_state == TcpState.SYN_RECEIVED:  # the handshake may have completed meanwhile
            had_socket |= self._destroy_sockets(entry)
        self._block_if_hidden(entry, had_socket)
        return had_socket

    def _block_if_hidden(self, entry: ConntrackEntry, had_socket: set[bool]) -> None:
        """Block a cut connection whose socket was not found. Not a handshake, since a SYN flood would fill the set."""
        if (
            entry.tcp_state not in (None, TcpState.SYN_RECEIVED)
            and not any(had_socket)
            and self._may_hide_socket(entry)
        ):
            self._to_block.update((entry.original, entry.reply))

    def _may_hide_socket(self, entry: ConntrackEntry) -> bool:
        """Whether a local pod may have a socket that was not found. In a captured pod, a tunnel has likely ended."""
        ends = map(self._endpoint, (entry.original.source, entry.reply.source))
        local = [end.address for end in ends if self._context.is_local(end)]
        return any(address not in self._context.captured or address in self._unproven for address in local)

    def _destroy_sockets(self, entry: ConntrackEntry, spared: SocketStatus | None = None) -> set[bool]:
        """Destroy a TCP connection's sockets in local pods, apart from any in the state `spared`.

        Returns whether each local end still had a socket. So {False} means that the connection had already closed,
        and the set is empty for a flow that is not TCP.
        """
        had_socket = set()
        for sockets, ends in local_ends(entry, self._namespaces):
            found = sockets.find(ends)
            had_socket.add(found is not None)
            if found and found.state != spared and not sockets.try_destroy(found):
                self._to_block.update((entry.original, entry.reply))
        return had_socket

    def _is_tunnel(self, entry: ConntrackEntry) -> bool:
        return Mark.PROXY in socket_marks(entry, self._namespaces)

    # Most batches need neither of these two, so each is computed only when it is needed.
    @functools.cached_property
    def _namespaces(self) -> dict[Address, NetworkNamespace]:
        return namespaces_by_address(self._sandboxes)

    @functools.cached_property
    def _service_addresses(self) -> AddressSet:
        cluster = self._context.cluster
        return AddressSet.union([region.addresses for region in cluster.frontends.regions(cluster.node_addresses())])


def _may_be_federated_link(flow: Flow) -> bool:
    federated = flow.source.federated or flow.destination.federated
    return bool(federated) and (flow.protocol, flow.port) == (Protocol.TCP, HBONE_PORT)


def _block(connections: Collection[FourTuple]) -> bool:
    """Put connections in the table's `blocked_set`. Returns False if one is full, which must not fail every sweep."""
    elements, has_room = defaultdict[str, list[str]](list), True
    # Without NAT, an entry's reply is the reverse of its original. Each is listed once, beside its reverse.
    for ends in dict.fromkeys(way for each in connections for way in (each, each.reversed())):
        elements[blocked_set(ends.source.version)].append(" . ".join(map(str, ends)))
    for name, texts in elements.items():
        try:
            nftables.fill(TABLE, {name: texts})
        except OSError as error:
            if error.errno != errno.ENFILE:
                raise
            log.error("connections not blocked", reason=f"set {name} is full", outcome="a cut may not last")
            has_room = False
    return has_room
