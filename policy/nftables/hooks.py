"""The base chains: which packets are judged, and by which pod's chains.

Forward and input come after DNAT and before SNAT. Egress and ingress each have a base chain, so that an accept by the
sender's leaves the receiver's still to pass. What the node itself sends takes the output hook, and is not judged.
"""

from policy.cluster import Cluster
from policy.flow import Direction
from policy.nftables import syntax
from policy.nftables.host import Host, Link
from policy.nftables.layout import BRIDGE_TABLE, TABLE, Layout
from policy.nftables.order import DROP, Order
from policy.nftables.syntax import FAMILIES, SYN

# The conntrack label of a flow whose decision has turned to deny. Labels, unlike marks, are not fought over by CNIs.
CUT_LABEL = 119

_SIDE = {Direction.EGRESS: "saddr", Direction.INGRESS: "daddr"}
# A hop limit of 255 shows that the packet was not routed here.
_NEIGHBOUR_DISCOVERY = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } ip6 hoplimit 255 accept"
_MULTICAST_LISTENING = "icmpv6 type { mld-listener-report, mld2-listener-report } ip6 daddr ff02::/16 accept"


def timeouts_name(family: syntax.Family) -> str:
    return f"half_close{family.version}"


def lay_out(cluster: Cluster, host: Host) -> Layout:
    layout = Layout()
    verdicts = _verdicts(layout, cluster, host)
    local = {
        version: layout.listed_set(f"local{version}", family.address_type, verdicts[Direction.EGRESS, version])
        for version, family in FAMILIES.items()
    }
    cut = layout.fixed_chain("cut", ["tcp flags & rst == rst accept", "meta l4proto tcp reject with tcp reset", DROP])
    established = [f"ct label {CUT_LABEL} goto {cut}", "ct state established,related accept", _NEIGHBOUR_DISCOVERY]

    judge: dict[Direction, list[str]] = {direction: [*established] for direction in Direction}
    for (direction, version), by_address in verdicts.items():
        family = FAMILIES[version]
        address = f"{family.header} {_SIDE[direction]}"
        judge[direction] += [
            f"{address} {local[version]} ct state invalid drop",
            f'{address} {local[version]} {SYN} ct timeout set "{timeouts_name(family)}"',
            f"{address} vmap {layout.verdict_map(f'{direction}{version}', family.address_type, by_address)}",
            # Reached only by a packet that meets the map in the instant that its entry is replaced.
            f"{address} {local[version]} drop",
        ]
    layout.fixed_chain("from_pod", judge[Direction.EGRESS], "forward priority -2")
    layout.fixed_chain("to_pod", judge[Direction.INGRESS], "forward priority -1")
    layout.fixed_chain("to_node", ["iif lo accept", *judge[Direction.EGRESS]], "input priority -2")
    layout.fixed_chain("from_node", established[:1], "output priority -2")

    # Before conntrack, so that a forged packet cannot disturb a real flow's entry.
    misrouted = [
        f"{FAMILIES[version].header} saddr {name} fib saddr . iif oif missing drop" for version, name in local.items()
    ]
    routed = _guard_sources(layout, TABLE, [link for link in host.links if not link.bridged])
    layout.fixed_chain("sources", [routed, _NEIGHBOUR_DISCOVERY, *misrouted], "prerouting priority -350")
    if ports := [link for link in host.links if link.bridged]:
        # An inet table sees the bridge as the input interface, never the port.
        layout.fixed_chain(
            "sources", [_guard_sources(layout, BRIDGE_TABLE, ports)], "prerouting priority -350", BRIDGE_TABLE
        )
    return layout


def _verdicts(layout: Layout, cluster: Cluster, host: Host) -> dict[tuple[Direction, int], dict[str, str]]:
    verdicts: dict[tuple[Direction, int], dict[str, str]] = {
        (direction, version): {} for direction in Direction for version in FAMILIES
    }
    abandoned = {address for link in host.links if not link.owned for address in link.addresses}
    abandoned -= {address for link in host.links if link.owned for address in link.addresses}
    claimed = {address for pod in cluster.pods_on(host.node) if not pod.host_network for address in pod.addresses}
    for address in claimed | abandoned:
        end = cluster.endpoint(address)
        if end.pod and end.pod.node != host.node:
            continue
        for direction in Direction:
            verdicts[direction, address.version][str(address)] = (
                DROP
                if address in abandoned
                else Order(layout, cluster, host.held, end, direction, address in host.captured).verdict()
            )
    return verdicts


def _guard_sources(layout: Layout, table: str, links: list[Link]) -> str:
    """A rule that lets a pod's link carry packets from the pod's own addresses only."""
    own = {
        version: layout.listed_set(
            f"own{version}",
            f"ifname . {family.address_type}",
            [
                f"{syntax.interface(link.interface)} . {address}"
                for link in links
                for address in link.addresses
                if link.owned and address.version == version
            ],
            table,
        )
        for version, family in FAMILIES.items()
    }
    rules = [
        _NEIGHBOUR_DISCOVERY,
        # Policy knows a neighbour by its pod address, not its link-local one.
        "ip6 daddr fe80::/10 drop",
        *(f"iifname . {FAMILIES[version].header} saddr {name} accept" for version, name in own.items()),
    ]
    if table == BRIDGE_TABLE:
        rules = ["ether type vlan drop", *rules, f"iifname . arp saddr ip {own[4]} accept", _MULTICAST_LISTENING]
    names = layout.listed_set("links", "ifname", [syntax.interface(link.interface) for link in links], table)
    return f"iifname {names} goto {layout.fixed_chain('own_source', [*rules, DROP], table=table)}"
