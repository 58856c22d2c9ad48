"""Auditing the flows that are already open. A pool of connections would otherwise go unseen until `enforce` cut it."""

from contextlib import closing

from kernel.conntrack import Conntrack, Entry, TcpState
from kernel.inet import Address
from kernel.routing import local_addresses
from policy.cluster import Tiers
from policy.decide import decide
from policy.federation import HBONE_PORT
from policy.flow import Direction, Flow
from policy.nftables.syntax import PROTOCOLS_BY_NUMBER
from policy.objects import Mesh
from proxy.connection_log import Ruling
from proxy.view import View


class OpenFlows:
    def __init__(self, view: View) -> None:
        self._view = view
        self._judged_under: dict[Address, tuple[Mesh, Tiers]] = {}

    def audit(self) -> None:
        """Log the findings for each pod under audit whose label or policies have changed. Blocks."""
        cluster, earlier = self._view.cluster, self._judged_under
        ends = (cluster.endpoint(address) for pod in cluster.pods_on(self._view.node) for address in pod.addresses)
        now = {end.address: (end.mesh, cluster.policies_for(end)) for end in ends if self._view.is_local(end)}
        self._judged_under = now
        changed = {
            each for each in now.keys() & earlier.keys() if now[each] != earlier[each] and _is_audited(*now[each])
        }
        if changed:
            own = local_addresses()
            with closing(Conntrack()) as conntrack:
                for entry in conntrack.entries(changed):
                    if entry.tcp_state in (None, TcpState.ESTABLISHED) and entry.original.source not in own:
                        self._audit(entry, changed)

    def _audit(self, entry: Entry, subjects: set[Address]) -> None:
        """As it would be made now, since that is what a rule must allow."""
        cluster, port = self._view.cluster, entry.reply.source_port
        source, destination = map(cluster.endpoint, (entry.original.source, entry.reply.source))
        if destination.federated or (source.federated and port == HBONE_PORT):
            return  # only the proxy knows the identity and the port
        flow = Flow.new(source, destination, PROTOCOLS_BY_NUMBER.get(entry.protocol), port)
        for direction in Direction:
            if flow.subject(direction).address in subjects and (answer := decide(cluster, flow, direction)).allowed:
                ruling = Ruling(self._view, flow, direction, answer, by="table")
                if ruling.has_audit_finding:
                    ruling.log(entry.original.source_port, "open")


def _is_audited(mesh: Mesh, tiers: Tiers) -> bool:
    return mesh is Mesh.AUDIT or any(policy.audit_only for tier in tiers.values() for policy in tier)
