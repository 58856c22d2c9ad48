"""Cutting the open connections that no proxy carries, once policy denies them.

These are UDP, SCTP, and TCP that is in plaintext because an end is not enrolled, or was not when it connected. The
proxy cuts the connections that it carries itself (see proxy/guards.py).

Once a flow has had a reply, the node table accepts its packets with no decision, so a new rule does not touch it. When
a policy turns to deny:

1. The reconciler writes the new node table, so no more such flows can begin, and calls `take_scope`. The scope has the
   addresses that have changed, and the local pods whose policies have.
2. It lists their conntrack entries for `cut_among`, which calls `decide` again for each end that is a pod on this node.
3. If a TCP connection is denied, its socket in the local pod is destroyed. The local application gets ECONNABORTED and
   the far one gets a reset, at once, even if both are idle.
4. The entry of a denied flow, of any protocol, gets CUT_LABEL. The node table (policy/nftables/hooks.py) then stops its
   packets in both directions: it answers TCP with a reset, and drops anything else. To delete the entry would not do,
   since the next packet would make a new one, perhaps from the server's side, which policy may allow.
5. The cut is logged as a `connection` line with `outcome` "cut" and `by` "table".

If policy allows a labelled flow again, its entry is deleted. A UDP flow then resumes, and a TCP client must reconnect.

The exceptions:

- A denied connection that is still in its handshake only loses its entry, and the table decides its next SYN.
- The flows of an address that has lost its pod are ended whatever policy says, so that the next pod inherits none.
- The node's own connections are left alone, unless they are labelled as not the kubelet's.
- Plaintext between two enrolled pods is cut whatever policy says, if one's capture is not proven (capture/proof.py).
- So is an enrolled application's own connection on the HBONE port, once the tables would take it for a link.
- An agent that only observes (`NodeContext.observing`) cuts nothing here for policy's sake.
- On a kernel that cannot destroy sockets, an application learns of the cut only when it next sends. The
  connection is also put in the table's `blocked_set`, since the label lasts no longer than the conntrack entry.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Collection, Container, Iterable

from msgspec import Struct
from msgspec.structs import replace

from kernel import nftables
from kernel.conntrack import Conntrack, ConntrackEntry, TcpState
from kernel.inet import Address, FourTuple
from kernel.netns import NetworkNamespace
from kernel.routing import local_addresses
from kernel.sockdiag import SocketStatus
from policy.addresses import AddressSet
from policy.ambient import decide_link, is_link
from policy.decide import Answer, decide
from policy.events import Change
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
from proxy.unproxied.policy_tracker import PolicyTracker
from proxy.unproxied.sockets import local_ends, namespaces_by_address, open_sockets, read_sockets, socket_marks


class CutScope(Struct):
    """The flows that must be decided again. It is false if there are none."""

    addresses: set[Address] = set()
    vacated: set[Address] = set()  # those of them that have lost their pod
    unproven: set[Address] = set()  # those whose capture was not proven at the time, even if it is by now
    everything: bool = False
    untracked_too: bool = False  # also the connections that conntrack never saw

    def __bool__(self) -> bool:
        return self.everything or bool(self.addresses)

    @property
    def ends(self) -> set[Address] | None:
        """The argument for `Conntrack.entries`."""
        return None if self.everything else self.addresses

    def add(self, other: "CutScope") -> None:
        self.addresses |= other.addresses
        self.vacated |= other.vacated
        self.unproven |= other.unproven
        self.everything |= other.everything
        self.untracked_too |= other.untracked_too


class FlowCutter:
    """Works out which flows a change may affect, and cuts the denied ones.

    The methods that cut block, and the cluster must not change until they return.
    """

    def __init__(self, view: NodeContext) -> None:
        self._context = view
        self._policies = PolicyTracker(view)
        self._owed = CutScope(everything=True)  # what the next scope must add: at the start, any flow may be denied
        self._conntrack = Conntrack()  # opened now, so that a first cut needs no descriptor for it
        weakref.finalize(self, self._conntrack.close)

    def note_gap(self) -> None:
        """Note that the node table was missing or damaged for a while.

        The next scope then has every flow, and also the connections that conntrack never saw.
        """
        self._owed.everything = self._owed.untracked_too = True

    def take_scope(self, change: Change) -> CutScope:
        """The flows that a change may have denied. Call it once the node table has the change."""
        scope, self._owed = self._owed, CutScope()
        scope.add(CutScope(change.addresses, change.vacated, set(self._context.unproven)))
        if scope.everything or change.policies:
            scope.addresses.update(self._policies.refresh())
        else:
            self._policies.forget(change.addresses)  # cheaper than a refresh, which looks at every local pod
        return scope

    def cut_denied_flows(
        self, sandboxes: Collection[Sandbox], change: Change, listed: Iterable[ConntrackEntry] | None = None
    ) -> None:
        """Cut all the flows in a change's scope that are denied, in one call.

        `listed` saves a walk of conntrack, if the flows of the change's addresses have been listed since the node table
        got the change.
        """
        scope = self.take_scope(change)
        try:
            if listed is not None and scope.ends == change.addresses:
                self.cut_among(scope, sandboxes, local_addresses(), self._conntrack.read_again(listed))
            elif scope:
                self.cut_among(scope, sandboxes, local_addresses(), self._conntrack.entries(scope.ends))
            if scope.untracked_too:
                self.cut_untracked(sandboxes)
        except OSError:
            self._owed.add(scope)
            raise

    def cut_among(
        self,
        scope: CutScope,
        sandboxes: Collection[Sandbox],
        node_addresses: Container[Address],
        entries: Iterable[ConntrackEntry],
    ) -> None:
        """Cut those of these flows that are denied, and end those of the scope's vacated addresses."""
        batch = _Batch(self._context, sandboxes, self._conntrack, node_addresses, scope.unproven)
        for entry in entries:
            if entry.original.source in scope.vacated or entry.reply.source in scope.vacated:
                batch.destroy_sockets(entry)
                self._conntrack.delete(entry)
            else:
                batch.review(entry)
        batch.block_undestroyed()

    def end_flows(self, sandboxes: Collection[Sandbox], vacated: set[Address]) -> None:
        """End all the flows of these addresses, and decide no other."""
        listed = self._conntrack.entries(vacated)
        entries = (entry for entry in listed if entry.original.source in vacated or entry.reply.source in vacated)
        self.cut_among(CutScope(vacated, vacated), sandboxes, (), entries)

    def cut_untracked(self, sandboxes: Collection[Sandbox]) -> None:
        """Cut the denied connections that conntrack never saw."""
        batch = _Batch(self._context, sandboxes, self._conntrack, local_addresses())
        batch.review_untracked()
        batch.block_undestroyed()


class _Batch:
    """Decides some flows again. It caches what it looks up, so it must not outlive a change in the cluster."""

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
        self._undestroyed: set[FourTuple] = set()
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
        if looks_closed and not self._may_be_open_and_denied(entry, flow):
            return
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

    def _may_be_open_and_denied(self, entry: ConntrackEntry, flow: Flow) -> bool:
        """Conntrack believes a reset that never reaches the socket, and goes on passing the connection's packets."""
        if not self._denial(flow.in_plaintext()):
            self._allowed_closed.add(entry.without_client_port())
            return False
        return any(sockets.find(ends) for sockets, ends in local_ends(entry, self._namespaces))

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
            self.destroy_sockets(entry)  # so that one which is left gets blocked, even if that has failed before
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
            self.destroy_sockets(entry, spared=SocketStatus.SYN_SENT)

    def _bypasses_capture(self, entry: ConntrackEntry, flow: Flow) -> bool:
        has_unproven_end = not self._unproven.isdisjoint((flow.source.address, flow.destination.address))
        return has_unproven_end and not self._is_tunnel(entry)

    def _cut_bypass(self, entry: ConntrackEntry, flow: Flow) -> None:
        if not entry.has_label(CUT_LABEL):
            self._cut(entry)
            direction = Direction.EGRESS if flow.source.address in self._unproven else Direction.INGRESS
            reason = "it is in plaintext, and the pod's capture is not proven"
            log_cut(replace(flow, mtls=False), entry.original.source_port, direction, reason)

    def _is_hbone_link(self, entry: ConntrackEntry, flow: Flow) -> bool:
        """Whether this is a proxy's HBONE link. Policy applies to the connections inside one, and not to its port."""
        federated = flow.source.federated or flow.destination.federated
        if not (federated and (flow.protocol, flow.port) == (Protocol.TCP, HBONE_PORT)):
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
                                self._undestroyed.add(ends)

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
        """Reset both applications and block the flow. Returns the same as `destroy_sockets`.

        The socket must go before the label is set. The table answers a labelled packet with a reset to its sender
        alone, so a local application that sent in between would lose its socket, and nothing would reset the far one.
        """
        had_socket = self.destroy_sockets(entry)
        self._conntrack.label_or_delete(entry, CUT_LABEL)
        if entry.tcp_state == TcpState.SYN_RECEIVED:  # the handshake may have completed meanwhile
            had_socket |= self.destroy_sockets(entry)
        return had_socket

    def destroy_sockets(self, entry: ConntrackEntry, spared: SocketStatus | None = None) -> set[bool]:
        """Destroy a TCP connection's sockets in local pods, apart from any in the state `spared`.

        Returns whether each local end still had a socket. So {False} means that the connection had already closed,
        and the set is empty for a flow that is not TCP.
        """
        had_socket = set()
        for sockets, ends in local_ends(entry, self._namespaces):
            found = sockets.find(ends)
            had_socket.add(found is not None)
            if found and found.state != spared and not sockets.try_destroy(found):
                self._undestroyed.update((entry.original, entry.reply))
        return had_socket

    def block_undestroyed(self) -> None:
        """Have the table block the connections whose sockets the kernel could not destroy."""
        elements = defaultdict(list)
        for ends in {*self._undestroyed, *map(FourTuple.reversed, self._undestroyed)}:
            elements[blocked_set(ends.source.version)].append(" . ".join(map(str, ends)))
        if elements:
            nftables.fill(TABLE, elements)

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
