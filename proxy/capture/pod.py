"""The capture of one pod: the agent's sockets in its network namespace, and installing and removing its rules.

A socket stays in the namespace where it was made. So the agent enters a pod only to open sockets or to write rules,
and uses those sockets from its own event loop. For each pod, a `Capture` has:

- an NFLOG socket, on which the copies of held SYNs arrive;
- for each IP version, a raw socket that sends released SYNs, and a transparent listener that accepts steered ones;
- netlink sockets that look up the pod's TCP sockets, and that hear when someone changes the rules.

A capture goes through these stages:

1. The constructor opens the sockets, or adopts those of the last agent in a hand-over. Nothing is captured yet.
2. The first `apply` adds the loopback route and the table of rules.py. The connections that are already open must go
   on working, so it holds new SYNs first, then lists the open ones, and then exempts just those as "old flows".
3. Later calls of `apply` rewrite the rules, as when the held addresses change. When the pod is un-enrolled they stop
   holding SYNs, and its proxied connections drain.
4. If someone else changes the table or the route, `check_for_damage` notices. `repair` then writes them again, and
   resets the connections that began in between.
5. `close` closes the sockets and leaves the rules, so that a pod with no agent fails closed. Only `remove_rules` takes
   them out.

A sidecar uses the same class for its own network namespace.
"""

import functools
import math
import socket
import time
from collections.abc import Container
from contextlib import ExitStack, closing, suppress
from ipaddress import ip_address
from pathlib import Path

from msgspec.structs import replace

from kernel import nftables, xt_tproxy
from kernel.conntrack import Conntrack
from kernel.features import Feature, missing_features
from kernel.inet import FAMILIES, Address, FourTuple, address_from, text_of
from kernel.netns import NetworkNamespace, OwnNamespace
from kernel.nflog import PacketLog
from kernel.notices import ChangeListener, SharedTableListener
from kernel.routing import interface_mtu, local_addresses
from kernel.sockdiag import SocketStatus, TcpSockets, is_server_port
from policy.addresses import AddressSet
from policy.nftables.pod_layout import POD_TABLE
from proxy.capture import ztunnel
from proxy.capture.marks import ALL_MARKS, ROUTING_TABLE, Mark, loopback_route
from proxy.capture.rules import LOG_GROUP, LOOPBACK, SIDECAR_CHAIN, TABLE, CaptureRules, HeldAddresses
from proxy.capture.steering import TPROXY_CHAIN
from proxy.capture.syn import COPIED_BYTES, Syn
from proxy.handover_state import CaptureState
from proxy.sockets import Socket, configure

SYN_BUFFER_BYTES = 4 << 20  # a burst of a few thousand connects
_BACKLOG = 4096
_USUAL_MTU, _HEADER_BYTES, _MAX_SEGMENT_SIZE = 1500, {4: 40, 6: 60}, 32767
_OPEN = (SocketStatus.ESTABLISHED, SocketStatus.CLOSE_WAIT)
_NON_BLOCKING_STREAM = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
_IPV6_TRANSPARENT = 75
_TRANSPARENT = {4: (socket.IPPROTO_IP, socket.IP_TRANSPARENT), 6: (socket.IPPROTO_IPV6, _IPV6_TRANSPARENT)}


class Capture:
    """The agent's sockets and rules in one pod. `apply` and `repair` block, so call them in a worker thread."""

    def __init__(
        self, namespace: NetworkNamespace, addresses: tuple[Address, ...], estate: CaptureState | None = None
    ) -> None:
        """`estate` has the sockets that the last agent handed over, if there was a hand-over."""
        inherited = estate
        self.namespace = namespace
        self.addresses = addresses
        self.rules: CaptureRules | None = None  # as this process has last written them
        self._inherited = inherited is not None
        self._is_pod = not isinstance(namespace, OwnNamespace)  # and not a sidecar's machine
        self._may_edit_packets = not namespace.is_in_user_namespace()
        self._has_tproxy = Feature.NFT_TPROXY not in missing_features()
        self.foreign_tables: list[str] = []  # the pod's own nftables and iptables tables
        self.beside_ztunnel = False  # whether the rules must work beside those of Istio's ambient mesh
        self.unproven: str | None = None  # why its rules are not known to see the pod's traffic
        self.closed = False
        self.damage: set[str] = set()  # what someone else has changed: "table", "routing" or "steering"
        self.beyond_repair = False  # the last `repair` failed
        self._old_flows: dict[FourTuple, bytes] = {}  # each with its socket's cookie, since ports are reused
        self._captured_while_running_at = -math.inf
        self.listeners: dict[int, socket.SocketType] = {}
        self._injectors: dict[int, socket.socket] = {}
        with ExitStack() as stack:
            with namespace.entered():
                if inherited:
                    syns = PacketLog(inherited.syns)
                else:
                    syns = PacketLog.open(LOG_GROUP, COPIED_BYTES, SYN_BUFFER_BYTES)
                self.syns = stack.enter_context(closing(syns))
                self.sockets = stack.enter_context(closing(TcpSockets()))
                self.segment_sizes = {address.version: self._segment_size(address) for address in addresses}
                self._change_listeners: dict[str, ChangeListener | SharedTableListener] = {
                    "table": stack.enter_context(closing(SharedTableListener(namespace, TABLE))),
                    "routing": stack.enter_context(closing(ChangeListener.of_routing_table(ROUTING_TABLE))),
                }
                if not self._has_tproxy:
                    steering = ChangeListener.of_tables(*xt_tproxy.TABLES.values(), chain=TPROXY_CHAIN.name)
                    self._change_listeners["steering"] = stack.enter_context(closing(steering))
            for version in sorted({address.version for address in addresses}):
                raw = namespace.socket(FAMILIES[version], socket.SOCK_RAW, socket.IPPROTO_RAW)
                self._injectors[version] = stack.enter_context(raw)
                listener = inherited.listeners[version] if inherited else self.new_socket(version, Mark.PROXY)
                self.listeners[version] = stack.enter_context(closing(listener))
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, self.segment_sizes[version])
                if not inherited:
                    listener.bind((LOOPBACK[version], 0))  # a free port, since any fixed one may be the application's
                    listener.listen(_BACKLOG)
            self.ephemeral_ports = namespace.ephemeral_ports()
            self._resources = stack.pop_all()

    @property
    def in_force(self) -> bool:
        """Whether the pod has rules that lead to these sockets, written by this agent or the last."""
        return self._inherited or self.rules is not None

    @property
    def outdated(self) -> bool:
        """Whether `apply` must be called again, because the pod has gained or lost other rules than Watchword's."""
        wanted = self._proxies_nested(), self.beside_ztunnel
        return self.rules is not None and (self.rules.proxies_nested, self.rules.beside_ztunnel) != wanted

    def export_state(self) -> CaptureState:
        """The sockets that the next agent needs in a hand-over."""
        return CaptureState(self.syns.socket, self.listeners)

    def apply(self, held: HeldAddresses, *, holding: bool = True) -> None:
        """Write the pod's rules. With `holding` False, new connections go direct and the proxied ones drain."""
        ports = {version: listener.getsockname()[1] for version, listener in self.listeners.items()}
        with self.namespace.entered():
            if self.rules is None:
                self.foreign_tables = foreign_tables()
            rules = CaptureRules(
                self.addresses,
                ports,
                held,
                holding,
                may_edit_packets=self._may_edit_packets,
                covers_nested=self._is_pod,
                proxies_nested=self._proxies_nested(),
                has_tproxy=self._has_tproxy,
                sets_timeouts=Feature.NF_CONNTRACK_TIMEOUT not in missing_features(),
                beside_ztunnel=self.beside_ztunnel,
            )
            nftables.run(self._first_script(rules) if self.rules is None else rules.script())
        if holding and self.rules and not self.rules.holding:
            self._captured_while_running_at = time.monotonic()
        self.rules = rules

    def check_for_damage(self) -> bool:
        """Add others' changes to `damage`, and return whether `repair` has work to do. It is cheap, and never waits."""
        if self.rules is None or self.beyond_repair:
            return False
        self.damage.update(part for part, listener in self._change_listeners.items() if listener.take())
        return bool(self.damage)

    def repair(self) -> int:
        """Restore what `damage` names. Returns how many connections had begun without the rules, and were reset."""
        assert self.rules is not None
        self.beyond_repair, reset = True, 0
        with self.namespace.entered():
            self._lead_to_listeners()
            if "table" in self.damage:
                # Keep only the known old flows. A new listing would exempt the application's proxied connections too.
                live = _connection_cookies()
                self._old_flows = {ends: cookie for ends, cookie in self._old_flows.items() if live.get(ends) == cookie}
                nftables.run(f"add table {TABLE}\ndelete table {TABLE}\n{self.rules.script(self._old_flows)}")
                reset = self._reset_undecided()
        self.damage, self.beyond_repair = set(), False
        return reset

    def new_socket(self, version: int, mark: Mark) -> socket.SocketType:
        """Make a marked TCP socket in the pod. It is transparent, so it can use an address that is not the pod's."""
        sock = self.namespace.socket_from(_node_namespace(), FAMILIES[version], _NON_BLOCKING_STREAM)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
        # So that the application can still bind a port on which the proxy has a connection.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(*_TRANSPARENT[version], 1)
        configure(sock)
        return sock

    def accept(self, version: int) -> tuple[Socket, FourTuple]:
        """Accept a steered connection, and return it with the ends of its SYN. Raises BlockingIOError if none waits."""
        # The public accept() takes longer to wrap the descriptor than the kernel takes to give it.
        descriptor, peer = self.listeners[version]._accept()  # type: ignore[attr-defined]
        raw = socket.SocketType(FAMILIES[version], socket.SOCK_STREAM, 0, descriptor)
        local = raw.getsockname()
        return Socket(raw), FourTuple(address_from(peer[0]), peer[1], address_from(local[0]), local[1])

    def inject(self, syn: Syn, mark: Mark) -> None:
        """Send a held SYN again inside the pod, with a mark for the rules."""
        injector = self._injectors[syn.ends.destination.version]
        injector.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
        try:
            injector.sendto(syn.packet, socket.MSG_DONTWAIT, (text_of(syn.ends.destination), 0))
        except OSError:
            return  # a reject rule shows as an error here. After any other loss, the sender retransmits

    def plaintext_connections(self) -> int:
        """How many connections with cluster addresses are still open from before capture."""
        cluster = self._cluster_addresses()
        return sum(ends.destination in cluster and self.sockets.find(ends) is not None for ends in self._old_flows)

    def is_ztunnels_last_dial(self, ends: FourTuple) -> bool:
        """Whether an outgoing SYN is ztunnel's, and may be for a connection that it accepted before capture."""
        if time.monotonic() > self._captured_while_running_at + ztunnel.LAST_DIALS:
            return False
        found = self.sockets.find(ends)
        return found is not None and found.mark == ztunnel.SOCKET_MARK

    def serves_on(self, port: int, listening: Container[int]) -> bool:
        """Whether the pod is the server of a connection on this port of its own, even if its listener has closed."""
        return is_server_port(port, listening, self.ephemeral_ports)

    def has_proxied_sockets(self) -> bool:
        """Whether the rules are still needed: by an agent that is draining, or by a closed socket's last bytes."""
        proxied = (sock for sock in self.sockets.connected() if sock.mark in ALL_MARKS)
        return any(sock.unacknowledged_bytes or sock.state in _OPEN for sock in proxied)

    def close(self) -> None:
        self.closed = True
        self._resources.close()

    def _segment_size(self, address: Address) -> int:
        """The segment size to offer an application: what a peer beyond the pod would. Call it in the pod.

        With loopback's far larger one, the kernel would give each of the application's sockets megabytes to fill.
        """
        interface = self.sockets.interface_of(address)
        mtu = interface_mtu(interface) if interface else _USUAL_MTU
        return min(mtu - _HEADER_BYTES[address.version], _MAX_SEGMENT_SIZE)

    def _lead_to_listeners(self) -> None:
        """Add what steering needs outside the capture table. The calling thread must be in the pod."""
        for version, listener in self.listeners.items():
            loopback_route(version).add()
            if not self._has_tproxy:
                TPROXY_CHAIN.write(ip_address(LOOPBACK[version]), listener.getsockname()[1])

    def _proxies_nested(self) -> bool:
        return self._is_pod and self._may_edit_packets and bool(self.foreign_tables)

    def _cluster_addresses(self) -> AddressSet:
        held = self.rules.held if self.rules else HeldAddresses()
        return AddressSet.union([held.pods, *(region.addresses for region in held.services if not region.ports)])

    def _reset_undecided(self) -> int:
        """Reset the connections with cluster addresses that began while the rules were missing, and count them.

        The rules would refuse their next packets anyway, but an idle application would not learn of that.
        """
        cluster = self._cluster_addresses()
        with closing(TcpSockets()) as sockets, closing(Conntrack()) as conntrack:
            unmarked = [sock for sock in sockets.connected() if sock.mark not in ALL_MARKS]
            entries = (entry for entry in conntrack.entries() if entry.mark in ALL_MARKS)
            decided = {ends for entry in entries for ends in (entry.original, entry.reply)}.union(self._old_flows)
            undecided = [
                sock
                for sock in unmarked
                if sock.ends not in decided
                and sock.ends.source in self.addresses
                and sock.ends.destination not in self.addresses
                and sock.ends.destination in cluster
            ]
            for sock in undecided:
                sockets.try_destroy(sock)
        return len(undecided)

    def _first_script(self, rules: CaptureRules) -> str:
        """Prepare the pod for its first rules from this process, and return their script, which exempts old flows."""
        self._lead_to_listeners()
        if self._is_pod and TABLE in _tables() and not has_agents_rules():
            # A dead sidecar has left its table. Unmark it, so that the agent removes it when the pod is un-enrolled.
            nftables.run(f"delete chain {TABLE} {SIDECAR_CHAIN}")
        old_flow_sets = [declared for declared in nftables.declarations("set") if declared.table == TABLE]
        if old_flow_sets or self._inherited:
            # Keep an earlier agent's list of old flows. A new listing would exempt the connections that it proxied.
            listed = frozenset(
                FourTuple(ip_address(own), own_port, ip_address(far), far_port)
                for declared in old_flow_sets
                for own, own_port, far, far_port in nftables.concatenations(declared)
            )
            self._old_flows = {ends: cookie for ends, cookie in _connection_cookies().items() if ends in listed}
            return rules.script(self._old_flows)
        # Hold new connections first, so that none can begin between the listing and the rules.
        interim = replace(rules, knows_old_flows=False)
        nftables.run(interim.script())
        self._old_flows = {
            ends: cookie for ends, cookie in _connection_cookies().items() if ends.source in self.addresses
        }
        if self._old_flows:
            self._captured_while_running_at = time.monotonic()
        return rules.script(self._old_flows, since=interim)


def _connection_cookies() -> dict[FourTuple, bytes]:
    """The connected sockets of the calling thread's namespace. A cookie is the kernel's unique ID for a socket."""
    with closing(TcpSockets()) as sockets:
        return {sock.ends: sock.cookie for sock in sockets.connected()}


@functools.cache
def _node_namespace() -> NetworkNamespace:
    """The namespace of the first caller. That is the node's, since the event loop makes and uses every capture."""
    return NetworkNamespace()


def remove_rules(namespace: NetworkNamespace) -> None:
    """Leave the pod as if it had never been captured. Blocks."""
    with namespace.entered():
        remove_own_rules()


def remove_own_rules() -> None:
    """Remove an agent's capture table and routes from the calling thread's namespace. A sidecar's are left alone."""
    if has_agents_rules():
        nftables.delete_table(TABLE)
        TPROXY_CHAIN.remove()
        for version in {address.version for address in local_addresses()}:
            loopback_route(version).remove()


def has_agents_rules() -> bool:
    """Whether the calling thread's namespace has a capture table that is an agent's, and not a sidecar's."""
    chains = {chain.name for chain in nftables.declarations("chain") if chain.table == TABLE}
    return bool(chains) and SIDECAR_CHAIN not in chains


def foreign_tables() -> list[str]:
    """The nftables and iptables tables of the calling thread's namespace, apart from Watchword's own."""
    return sorted(_tables() - {TABLE, POD_TABLE})


def _tables() -> set[str]:
    tables = {chain.table for chain in nftables.declarations("chain") if chain.name != TPROXY_CHAIN.name}
    for legacy in ("ip_tables", "ip6_tables"):
        with suppress(OSError):
            tables |= {f"{legacy} {name}" for name in Path(f"/proc/thread-self/net/{legacy}_names").read_text().split()}
    return tables
