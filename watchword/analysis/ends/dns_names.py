"""An end of a connection that is written as a DNS name, as a wildcard, or as NAME@ADDRESS."""

from policy.addresses import Address, parse_address
from policy.cluster import Cluster
from policy.objects import Node, Service
from policy.peers import DomainName
from policy.readers.field import closest, quote
from watchword.analysis.domain_names import egress_rules_in, parse_domain_name, patterns_in
from watchword.errors import WatchwordError

_LIKE_A_NODE = 0.9  # how similar a name must be to a node's to count as a misspelling of it


def parse_name_end(cluster: Cluster, end: str) -> tuple[str, Address | None] | None:
    """The name, and the address that it is pinned to. None if the text is no DNS name.

    Any name is a valid end, so one that was meant for something in the cluster would get a verdict about the internet.
    Such a name is refused, unless it has a final dot.
    """
    text, at, address = end.partition("@")
    name = parse_domain_name(text)
    if name is None:
        return None
    meant = None if at or text.endswith(".") else _meant_in(cluster, name)
    if meant:
        raise WatchwordError(f"{quote(end)} looks like {meant}; write that, or {name}. for a name outside the cluster")
    try:
        return name, parse_address(address) if at else None
    except ValueError:
        raise WatchwordError(f"{quote(address)} is not an IP address; write NAME@ADDRESS") from None


def names_within(cluster: Cluster, name: str) -> list[str]:
    """The name itself. For a wildcard, also each name and wildcard below it that a rule has."""
    return list(dict.fromkeys([name, *filter(DomainName(name).matches_name, patterns_in(egress_rules_in(cluster)))]))


def _meant_in(cluster: Cluster, name: str) -> str | None:
    if name.startswith("*."):
        return None
    service, namespace, *rest = name.split(".")
    if rest[:1] == ["svc"] or (not rest and cluster.get(Service, namespace, service)):
        return f"the Service {namespace}/svc/{service}"
    node = closest(name, [node.ref.name for node in cluster.every(Node) if "." in node.ref.name], _LIKE_A_NODE)
    return node and f"the node {node}"
