"""The nftables table inside a captured pod, which holds SYNs and steers connections to the proxy.

A SYN to or from a held address is copied to the agent and dropped. The agent sends it again with a mark (marks.py).
The rules store that mark in the connection's conntrack entry, and steer the rest of its packets by it. A SYN never
passes because of an entry alone, which may be an earlier connection's. So while the agent is down, connects wait and
nothing leaks. In short, for a pod at POD whose held addresses are HELD:

    output      SYN, meta mark REFUSE                 reject with tcp reset
                SYN, with a mark that admits it       ct mark set meta mark, accept
                SYN, ip saddr POD ip daddr HELD       log group 5757 drop
                SYN, ip saddr POD                     ct mark set DIRECT, accept
                ct mark OUTBOUND or INNER             meta mark set to the same, which routes it to lo
                any other ct mark of ours, or @old4   accept
                ip saddr POD ip daddr HELD            reject with tcp reset
    postrouting mark OUTBOUND or INNER, oif != lo     drop, so that plaintext cannot leave the pod
    prerouting  iif lo, mark OUTBOUND                 tproxy to the proxy's listener
                mark INBOUND                          tproxy to the proxy's listener
                not a SYN                             as the last two rules of output
    input       SYN, ip saddr HELD ip daddr POD       log group 5757 drop

The sets `old4` and `old6` list the "old flows": connections that were open before the pod was captured. They have no
mark, and go on in plaintext. Any other unmarked connection with a held address is "undecided", and is refused.

Only TCP is captured. nested.py adds the rules for containers inside the pod, and proof.py uses the chain `proof`.
steering.py stands in for `tproxy` on a kernel that lacks it. ztunnel.py is for a pod that Istio captures as well.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from kernel.inet import Address, FourTuple
from policy.addresses import AddressSet
from policy.frontends import Region
from policy.nftables import syntax
from policy.nftables.probes import IS_PROBE, PROBE_GROUP
from policy.nftables.syntax import FAMILIES, SYN, Family
from proxy.capture import nested, steering, ztunnel
from proxy.capture.marks import Mark

TABLE = "inet watchword_capture"
SIDECAR_CHAIN = "sidecar"  # an empty chain, which marks the table as a sidecar's so that agents leave it alone
LOG_GROUP = 5757
LOOPBACK = {4: "127.0.0.1", 6: "::1"}
# The source of the datagram that proves capture. These are reserved for documentation, so no real peer has them.
PROOF_SOURCES = {4: "192.0.2.57", 6: "2001:db8::57"}

_HOLD = f"log group {LOG_GROUP} drop"
_MAX_OLD_FLOWS = 1 << 20
_HOOKS = {
    # After conntrack and before the pod's own NAT. Only a route chain looks the route up again when a mark changes.
    "outgoing": "type route hook output priority -150;",
    "translated": "type filter hook output priority 300;",
    "leaving": "type filter hook postrouting priority 300;",
    "proof": "type filter hook prerouting priority -500;",  # before any rule of the pod's own can drop the datagram
    "incoming": "type filter hook prerouting priority -150;",
    # An incoming SYN is held after the namespace's own firewall has seen it, because the released copy comes by way of
    # loopback, which firewalls let through. It must be before IPVS, which takes packets at 98 and 99.
    "delivered": "type filter hook input priority 97;",
    "forwarded": "type filter hook forward priority 97;",
    **nested.HOOKS,
    **steering.HOOKS,
    **ztunnel.HOOKS,
}


class HeldAddresses(Struct, frozen=True):
    """The peers whose SYNs a pod's rules hold. Connections with any other address never wait for the agent."""

    pods: AddressSet = AddressSet()  # the pod networks and federated networks, held in both directions
    services: tuple[Region, ...] = ()  # held only when the pod is the client


class CaptureRules(Struct, frozen=True):
    """Everything that one pod's table depends on. `script` turns it into nft commands."""

    addresses: tuple[Address, ...]
    listener_ports: Mapping[int, int]  # by IP version
    held: HeldAddresses
    holding: bool = True  # False while draining: new connections go direct, and proxied ones live on
    knows_old_flows: bool = True  # False for the moment in which the flows from before capture are being listed
    may_edit_packets: bool = True  # recent kernels forbid that in a user namespace
    # Whether nested containers count as the pod. A sidecar's machine is no pod, and its containers are left alone.
    covers_nested: bool = False
    proxies_nested: bool = False  # if they are covered and this is False, their SYNs to held addresses are dropped
    has_tproxy: bool = True  # whether the kernel has the `tproxy` statement
    sets_timeouts: bool = True  # whether it has `ct timeout` objects; see proxy/half_closed.py
    beside_ztunnel: bool = False  # whether Istio's ambient mesh may have rules in the pod

    def script(self, old_flows: Iterable[FourTuple] = (), *, since: "CaptureRules | None" = None) -> str:
        """Return the nft commands that replace the table's rules. Old flows that are already in its sets stay there.

        If the rules in force are known, pass them as `since`, and only the chains that differ are written. Both must
        have the same chains.
        """
        chains = dict(self._chains())
        if since:
            chains = {name: chains[name] for name, rules in since._chains() if rules != chains[name]}
            lines = [f"flush chain {TABLE} {name}" for name in chains]
        else:
            lines = [f"add table {TABLE}", f"flush table {TABLE}"]
        for family in self._families():
            if self.sets_timeouts:
                lines.append(f"add ct timeout {TABLE} {family.timeouts_name} {syntax.half_close_timeouts(family)}")
            if self.knows_old_flows:  # the sets exist only once the listing is complete, which a later agent relies on
                definition = f"type {family.connection_type}; flags dynamic; size {_MAX_OLD_FLOWS};"
                lines.append(f"add set {TABLE} old{family.version} {{ {definition} }}")
        lines += (
            f"add element {TABLE} old{ends.source.version} {{ {' . '.join(map(str, ends))} }}" for ends in old_flows
        )
        lines += (f"add chain {TABLE} {name} {{ {_HOOKS.get(name, '')} }}" for name in chains)
        lines += (f"add rule {TABLE} {name} {rule}" for name, rules in chains.items() for rule in rules)
        return "\n".join(lines)

    def _chains(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each chain's name and rules.

        The helpers take `own` and `far`, which say where a packet has the pod's address and the peer's: "s" for its
        source or "d" for its destination. So ("s", "d") matches outgoing packets, and ("d", "s") incoming ones.
        """
        yield "outgoing", [
            "meta l4proto != tcp accept",
            f"{SYN} goto outgoing_syn",
            f"ct mark {Mark.OUTBOUND} ct direction original meta mark set {Mark.OUTBOUND} accept",
            f"ct mark {Mark.INNER} ct direction reply meta mark set {Mark.INNER} accept",
            "oif lo accept",
            *([f"{ztunnel.IS_INNER} accept"] if self.beside_ztunnel else []),
            *self._refuse_undecided("s", "d"),
        ]  # fmt: skip
        released = _any_of(Mark.PROXY, Mark.DIRECT, Mark.INBOUND, Mark.OUTBOUND, Mark.INNER)
        yield "outgoing_syn", [
            f"meta mark {Mark.REFUSE} reject with tcp reset",
            f"meta mark {Mark.UNREACHABLE} reject with icmpx host-unreachable",
            f"meta mark {released} ct mark set meta mark goto admit",
            "oif lo accept",
            *self._hold_or_admit("s", "d", _HOLD),
        ]  # fmt: skip
        # The pod's own DNAT could turn a connection that was never held towards an enrolled pod.
        yield "translated", [f"ct status dnat {SYN} goto translated_syn"]
        yield "translated_syn", [
            f"{match} meta l4proto tcp reject with tcp reset"
            for _, match in self._held_matches("s", "d") if self.holding
        ]  # fmt: skip
        plaintext = _any_of(Mark.OUTBOUND, Mark.INNER)
        # A routing rule keeps plaintext in the pod. The pod could put its own rule ahead of that, so drop what escapes.
        yield "leaving", [
            "oif lo accept",
            "meta l4proto tcp jump nested_leaving",
            *(f"{mark} {plaintext} drop" for mark in ("meta mark", "ct mark")),
            *([f"{ztunnel.IS_INNER} drop"] if self.beside_ztunnel else []),
        ]  # fmt: skip
        if self.beside_ztunnel:
            yield from ztunnel.chains(self._families())
        proxied = _any_of(Mark.OUTBOUND, Mark.INBOUND)
        yield "incoming", [
            "meta l4proto != tcp accept",
            f"iif lo {SYN} meta mark {proxied} goto to_listener",  # even if conntrack has refused to track it
            f"iif lo ct mark {proxied} ct direction original goto to_listener",
            "iif lo accept",
            f"ct mark {Mark.OUTBOUND} jump nested_incoming",
            # The application's connection with the proxy is all on lo. Drop a packet from the network that matches it.
            f"ct mark {plaintext} drop",
            f"{SYN} goto incoming_syn",
            f"ct mark {Mark.INBOUND} goto to_listener",
            # A translated packet has this address only on its way through, as to a machine's containers.
            "ct status snat,dnat accept",
            *self._refuse_undecided("d", "s"),
        ]  # fmt: skip
        yield "proof", [
            f"{family.header} saddr {PROOF_SOURCES[family.version]} iif != lo {IS_PROBE} log group {PROBE_GROUP} drop"
            for family in self._families()
        ]  # fmt: skip
        yield "incoming_syn", self._hold_or_admit("d", "s", "accept")  # `filtered_syn` holds it, after the firewall
        filtered = [f"{SYN} iif != lo goto filtered_syn"] if self.holding else []
        yield "delivered", filtered
        yield "forwarded", [f"{SYN} jump nested_forwarded", *filtered]
        yield (
            "filtered_syn",
            [*self._hold_translated(), *(f"{match} {_HOLD}" for _, match in self._held_matches("d", "s"))],
        )
        # Lengthen conntrack's timeouts, or it would forget the mark of a connection that is half-closed and idle.
        yield "admit", [
            f'meta nfproto {family.name} ct timeout set "{family.timeouts_name}"'
            for family in self._families() if self.sets_timeouts
        ]  # fmt: skip
        if self.has_tproxy:
            steer = [f"meta l4proto tcp tproxy {self._listener(family)} accept" for family in self._families()]
            yield "to_listener", [*steer, f"{SYN} drop"]
        else:
            yield from steering.chains()
        # If conntrack has forgotten a proxied connection, its plaintext must not take the ordinary route.
        yield "undecided", ["tcp flags & rst == rst accept", "ct state invalid drop", "reject with tcp reset"]
        addresses = [self._nested_addresses(family) for family in self._families() if self.covers_nested]
        yield from nested.chains(addresses, _HOLD, holding=self.holding, proxying=self.proxies_nested)

    def _nested_addresses(self, family: Family) -> nested.NestedAddresses:
        own = next(str(address) for address in self.addresses if address.version == family.version)
        held = list(self._held_peers(family, "d", with_services=True))
        return nested.NestedAddresses(family, own, syntax.addresses(self.held.pods, family), held)

    def _hold_or_admit(self, own: str, far: str, if_held: str) -> list[str]:
        """The rules for an unmarked SYN: do `if_held` if the peer is held, and otherwise admit it as DIRECT."""
        # A new connection may reuse an old flow's ports, and must not inherit its exemption.
        forget = [f"delete @old{family.version} {{ {_old_flow_key(family, own, far)} }}" for family in self._families()]
        hold = [f"{match} {if_held}" for _, match in self._held_matches(own, far) if self.holding]
        direct = [f"{self._pod_match(family, own)} ct mark set {Mark.DIRECT} goto admit" for family in self._families()]
        return [*(forget if self.knows_old_flows else ()), *hold, *direct]

    def _hold_translated(self) -> Iterator[str]:
        """Hold a SYN to a port that DNAT publishes. Policy applies to the port as dialled, so undo the DNAT first."""
        for family in self._families():
            held = syntax.addresses(self.held.pods, family)
            if held:
                header = family.header
                undo = f"{header} daddr set ct original {header} daddr tcp dport set ct original proto-dst"
                action = f"{undo} {_HOLD}" if self.may_edit_packets else "reject with tcp reset"
                yield (
                    f"ct status dnat ct direction original ct original {self._pod_match(family, 'd')}"
                    f" {header} saddr {held} meta l4proto tcp {action}"
                )

    def _refuse_undecided(self, own: str, far: str) -> list[str]:
        """The rules for the packets after a SYN. Those with a held peer need a mark, or must be an old flow's."""
        rules = [f"ct mark {_any_of(*Mark)} accept"]
        if not self.knows_old_flows:
            # The listing would miss a handshake that completed just after it. Drop its SYN-ACK, so that it starts over.
            return [*rules, *(f"{match} tcp flags & syn == syn drop" for _, match in self._held_matches(own, far))]
        for family, match in self._held_matches(own, far):
            rules += [f"{_old_flow_key(family, own, far)} @old{family.version} accept", f"{match} goto undecided"]
        return rules

    def _held_matches(self, own: str, far: str) -> Iterator[tuple[Family, str]]:
        """Matches for packets between this pod and a held address."""
        for family in self._families():
            for peers in self._held_peers(family, far, with_services=own == "s"):
                yield family, f"{self._pod_match(family, own)} {peers}"

    def _held_peers(self, family: Family, side: str, *, with_services: bool) -> Iterator[str]:
        for addresses, ports in (Region(self.held.pods, None), *(self.held.services if with_services else ())):
            held = syntax.addresses(addresses, family)
            if held:
                on_ports = f" tcp dport {syntax.any_of(ports)}" if ports else ""
                yield f"{family.header} {side}addr {held}{on_ports}"

    def _pod_match(self, family: Family, own: str) -> str:
        return f"{family.header} {own}addr {syntax.addresses(AddressSet.of(self.addresses), family)}"

    def _listener(self, family: Family) -> str:
        host = LOOPBACK[family.version] if family.version == 4 else f"[{LOOPBACK[family.version]}]"
        return f"{family.header} to {host}:{self.listener_ports[family.version]}"

    def _families(self) -> list[Family]:
        return [FAMILIES[version] for version in self.listener_ports]


def _old_flow_key(family: Family, own: str, far: str) -> str:
    return f"{family.header} {own}addr . tcp {own}port . {family.header} {far}addr . tcp {far}port"


def _any_of(*marks: Mark) -> str:
    return "{ " + ", ".join(map(str, marks)) + " }"
