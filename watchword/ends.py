"""The ends and ports of a connection, as users write them."""

from policy.addresses import Address, parse_address
from policy.cluster import Cluster
from policy.flow import Flow
from policy.objects import Node, Pod
from policy.ports import HIGHEST_PORT, Protocol
from policy.readers.field import closest, quote
from watchword.errors import WatchwordError


def flow_between(cluster: Cluster, source: str, destination: str, protocol: Protocol, port: int) -> Flow:
    """Between two dual-stack pods, the connection uses the source's first address."""
    sources, destinations = addresses_of(cluster, source), addresses_of(cluster, destination)
    for first in sources:
        for second in destinations:
            if first.version == second.version:
                return Flow.new(cluster.endpoint(first), cluster.endpoint(second), protocol, port)
    raise WatchwordError(
        f"{source} has only IPv{sources[0].version} and {destination} only IPv{destinations[0].version}"
    )


def addresses_of(cluster: Cluster, end: str) -> tuple[Address, ...]:
    """The addresses of `namespace/pod`, of a node's name, or of an address."""
    try:
        return (parse_address(end),)
    except ValueError:
        pass
    if node := cluster.get(Node, "", end):
        return node.addresses
    namespace, _, name = end.partition("/")
    pod = cluster.get(Pod, namespace, name)
    if pod is None:
        meant = closest(end, [str(pod.ref) for pod in cluster.every(Pod)] + [n.ref.name for n in cluster.every(Node)])
        advice = f"did you mean {meant}?" if meant else "write NAMESPACE/POD, a node's name or an IP address"
        raise WatchwordError(f"the manifests have no pod or node {quote(end)}; {advice}")
    if pod.finished:
        raise WatchwordError(f"pod {end} has finished, and owns no address")
    for address in () if pod.host_network else pod.addresses:
        if (owner := cluster.endpoint(address).pod) and owner != pod:
            raise WatchwordError(f"the address of pod {end}, {address}, belongs to pod {owner.ref}")
    return pod.addresses


def parse_port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and 1 <= int(text) <= HIGHEST_PORT):
        raise WatchwordError(f"{quote(text)} is no port; write a number from 1 to {HIGHEST_PORT}")
    return int(text)


def parse_protocol(text: str) -> Protocol:
    try:
        return Protocol(text.upper())
    except ValueError:
        raise WatchwordError(f"{quote(text)} is no protocol; write TCP, UDP or SCTP") from None
