"""Recognises DNS in a flow log.

A log shows where the DNS servers are, but not who needs them. A running pod may look up no name for days, and yet its
replacement needs DNS at once. And a client uses TCP only when an answer is too long for UDP. So `suggest` allows the
cluster's DNS to every pod, on both protocols.
"""

from ipaddress import ip_address

from policy.ports import Protocol
from watchword.analysis.flows.record import LogRecord

PORT = 53
PROTOCOLS = (Protocol.UDP, Protocol.TCP)
USUAL_SERVICE = "kube-system/kube-dns"
OPENSHIFT = "openshift-dns"

_PORT_IN = {"kube-system": PORT, OPENSHIFT: 5353}  # the DNS pods' own port, by their namespace


def is_dns(line: LogRecord) -> bool:
    return line.protocol in PROTOCOLS and (line.destination.port == PORT or is_cluster_dns(line))


def is_cluster_dns(line: LogRecord) -> bool:
    """Whether it goes to a server that any pod may be set to use: the cluster's own, or a node's cache."""
    server = line.destination
    if line.protocol not in PROTOCOLS or server.federated:
        return False
    if server.withheld:
        return server.port == PORT and (server.service or "").partition("/")[0] in _PORT_IN
    if server.account:
        return server.port == _PORT_IN.get(server.account.namespace)
    link_local = bool(server.address) and ip_address(server.address).is_link_local
    return server.port == PORT and (server.node is not None or link_local)
