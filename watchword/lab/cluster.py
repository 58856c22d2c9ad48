"""The lab's hosts, kept in step with the manifests. This stands in for the runtime, the CNI and kube-proxy."""

import itertools
import json
import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from ipaddress import ip_network
from pathlib import Path
from typing import NamedTuple

from identity.authority import CertificateAuthority
from kernel import nftables
from kernel.files import replacing
from kernel.netns import NetworkNamespace
from policy.addresses import Address
from policy.cluster import Cluster
from policy.objects import Node, Pod, Ref
from watchword.agent import protocol
from watchword.analysis.ends.resolver import EndResolver
from watchword.analysis.placement import place
from watchword.analysis.workloads import workloads_of
from watchword.errors import WatchwordError
from watchword.lab.agent_process import AgentProcess
from watchword.lab.claims import LabClaims
from watchword.lab.dns.records import Records, follow, outside_records, service_records
from watchword.lab.dns.server_process import DnsServerProcess
from watchword.lab.dns.service import dns_endpoints, resolv_conf, with_dns_service
from watchword.lab.isolation import end_processes_in
from watchword.lab.kube_proxy import balancer_routes, service_rules
from watchword.lab.links import LabLinks
from watchword.lab.network import POD_GATEWAYS, Fabric, LabHost, check_usable
from watchword.lab.overlay import OVERLAY_MTU, Overlay, bridge_addresses, overlay_addresses
from watchword.lab.protocol import Datapath, LabOptions, LinkEnd
from watchword.lab.redirection import Redirector
from watchword.lab.services import complete_services
from watchword.sources.files import Manifest, objects_of


class _Node(NamedTuple):
    host: LabHost
    agent: AgentProcess
    overlay: Overlay | None
    redirector: Redirector | None


class _Sandbox(NamedTuple):
    pod: Pod
    host: LabHost


class LabCluster:
    """The nodes, pods and outside hosts of one lab, and the agents on its nodes.

    The agents read the cluster from one file of manifests, which stands in for the API server. They hear of pods
    through the same `add` and `delete` requests that the CNI plugin sends.
    """

    def __init__(self, directory: Path, options: LabOptions) -> None:
        self._directory = directory
        self._manifests_file = directory / "manifests.json"
        self.datapath = options.chosen_datapath
        self._fabric = Fabric(bridged=self.datapath in (Datapath.BRIDGE, Datapath.OVERLAY))
        self.links = LabLinks(directory.name, self._fabric.namespace)
        self._pod_networks = [ip_network(network) for network in options.pod_networks]
        self._relays = options.relays
        self._numbers = itertools.count()
        self._add_requests: dict[Ref, protocol.Add] = {}
        self._cluster = Cluster()
        self._ends = EndResolver(self._cluster)
        self._claims = LabClaims()
        self._sandboxes: dict[Ref, _Sandbox] = {}
        self._outside: dict[Address, LabHost] = {}
        self._service_rules: dict[NetworkNamespace, str] = {}
        self._outside_names: Records | None = None  # None: the lab has no DNS
        self._dns_server = DnsServerProcess(directory)
        self.nodes: dict[str, _Node] = {}
        self.manifests: list[Manifest] = []
        # In memory, so that the CA's key never touches a disk and goes when the lab does.
        self._authority_file = os.memfd_create("authority")
        self.replace_authority(CertificateAuthority.generate(options.trust_domain).to_pem())
        self.authority = f"/proc/{os.getpid()}/fd/{self._authority_file}"
        self._agent_arguments = [
            f"--filename={self._manifests_file}",
            f"--ca={self.authority}",
            f"--certificate-lifetime={options.certificate_seconds}s",
            f"--node-table={'observe' if options.observing else 'enforce'}",
            *options.agent_arguments,
        ]

    def apply(self, manifests: Sequence[Manifest], dns_names: Mapping[str, Sequence[str]] | None = None) -> None:
        """Make these manifests the whole state, and wait until it is enforced. If they are refused, nothing changes."""
        outside_names = self._outside_names if dns_names is None else outside_records(dns_names)
        if outside_names is not None:
            manifests = with_dns_service(manifests)
        completed = complete_services(place(manifests, self.manifests, self._pod_networks), self.manifests)
        placed = self._claims.added_to(completed)
        cluster = Cluster(objects_of(placed))
        pods = _pods_to_run(cluster)
        resolvers = set() if outside_names is None else dns_endpoints(cluster)
        if self.datapath is Datapath.OVERLAY:
            _check_overlay_addresses(cluster)
        self.links.check({address for pod in pods.values() for address in pod.addresses})
        nodes = {node.ref.name: node for node in cluster.every(Node)}
        stale = [name for name, node in self.nodes.items() if not _is_same_node(node, nodes.get(name))]
        gone = [
            sandbox
            for ref, sandbox in self._sandboxes.items()
            if sandbox.pod.node in stale or not _is_same_sandbox(sandbox.pod, pods.get(ref))
        ]
        # As with a kubelet, a pod's agent hears that its sandbox is going before the Pod object goes.
        served = [sandbox for sandbox in gone if self.nodes[sandbox.pod.node].agent.pid]
        try:
            self._call_agents((pod.node, protocol.Delete(host.uplink)) for pod, host in served)
            self._publish(placed)
        except WatchwordError:
            self._publish(self.manifests)
            self._call_agents((sandbox.pod.node, self._add_requests[sandbox.pod.ref]) for sandbox in served)
            raise
        self.manifests, self._cluster, self._outside_names = placed, cluster, outside_names
        self._ends = EndResolver(cluster, workloads_of(placed))

        # Remove before adding, since a new host may take over the address of an old one.
        self._remove_pods([sandbox.pod.ref for sandbox in gone])
        self._fabric.route_to_nodes({})
        self._remove_nodes(stale)
        holders: list[Node | Pod] = [*nodes.values(), *pods.values()]
        self._remove_outside_hosts(
            self._outside.keys() & {address for holder in holders for address in holder.addresses}
        )
        self._start_nodes(nodes.values())
        for node in self.nodes.values():
            if node.overlay:
                node.overlay.update(cluster)
        self._add_pods([pod for ref, pod in pods.items() if ref not in self._sandboxes], nodes)
        if outside_names is not None:
            namespaces = {endpoint: self._host_at(endpoint.address).namespace for endpoint in resolvers}
            self._dns_server.serve(service_records(placed, cluster) | outside_names, namespaces)
        self._translate_services(nodes)
        self.links.announce(self._linked_addresses())
        self._claims.collect(self._call_agents((name, protocol.Status()) for name in self.nodes))
        claimed = self._claims.added_to(completed)
        if claimed != placed:
            self._publish(claimed)
            self.manifests, self._cluster = claimed, Cluster(objects_of(claimed))

    def locate(self, target: str) -> LabHost:
        """The host of a pod, a node or an address, or that of a declared name's first address."""
        is_name = "/" not in target and target not in self.nodes
        declared = follow(self._outside_names or {}, target)[1] if is_name else None
        return self._host_at((declared or self._ends.addresses(target))[0])

    def resolv_conf(self, host: LabHost) -> str | None:
        """The text of the host's /etc/resolv.conf, if it is a pod and the lab has DNS."""
        if self._outside_names is not None:
            for sandbox in self._sandboxes.values():
                if sandbox.host is host:
                    return resolv_conf(self._cluster, sandbox.pod.ref.namespace, host.versions)
        return None

    def agent(self, node: str) -> AgentProcess:
        return self._node(node).agent

    def replace_authority(self, pem: bytes) -> None:
        """Swap a new in-memory file in under the same descriptor, so that no agent reads a half-written CA."""
        with os.fdopen(os.memfd_create("authority"), "wb") as temporary:
            temporary.write(pem)
            temporary.flush()
            os.dup2(temporary.fileno(), self._authority_file, inheritable=False)

    def partition(self, nodes: Sequence[str]) -> None:
        self._fabric.cut_off([self._node(name).host for name in nodes])

    def link(self, partner: LinkEnd, *, trial: bool) -> None:
        """Link to another lab. With `trial`, only check that their addresses do not clash."""
        self.links.check(self._linked_addresses(), [partner])
        if not trial:
            self.links.add(partner)
            self.links.announce(self._linked_addresses())

    def end(self) -> None:
        """Kill the agents and every other process in the lab. The last namespaces go when this process exits."""
        self.links.cut()
        self._dns_server.stop()
        for node in self.nodes.values():
            node.agent.stop(signal.SIGKILL)
        hosts = [node.host for node in self.nodes.values()] + [sandbox.host for sandbox in self._sandboxes.values()]
        self._release([*hosts, *self._outside.values()])

    def _host_at(self, address: Address) -> LabHost:
        """For an address that no host has, an outside host is created."""
        end = self._cluster.endpoint(address)
        if end.pod and end.pod.ref in self._sandboxes:
            return self._sandboxes[end.pod.ref].host
        if end.node and end.node.ref.name in self.nodes:
            return self.nodes[end.node.ref.name].host
        for node in self.nodes.values():
            if node.overlay and address in node.overlay.addresses:
                return node.host
        if end.pod or end.node:
            raise WatchwordError(f"{end.pod.ref if end.pod else address} is not running: apply the manifests again")
        if address not in self._outside:
            check_usable(address)
            self.links.check([address])
            self._outside[address] = self._fabric.add_host((address,), is_node=False)
            self.links.announce(self._linked_addresses())
        return self._outside[address]

    def _node(self, name: str) -> _Node:
        if name not in self.nodes:
            raise WatchwordError(f"the lab has no node {name}; its nodes are {', '.join(self.nodes)}")
        return self.nodes[name]

    def _linked_addresses(self) -> set[Address]:
        return {*self._outside, *(address for _, host in self._sandboxes.values() for address in host.addresses)}

    def _publish(self, manifests: Sequence[Manifest]) -> None:
        """Write the manifests where the agents read them, and wait until each has done so."""
        with replacing(self._manifests_file) as file:
            file.writelines(json.dumps(manifest.document).encode() + b"\n" for manifest in manifests)
        for node in self.nodes.values():
            node.agent.tell_predecessors()
        self._call_agents((name, protocol.Reload()) for name, node in self.nodes.items() if node.agent.pid)

    def _start_nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            name = node.ref.name
            if name not in self.nodes:
                host = self._fabric.add_host(node.addresses, is_node=True)
                # The folder is numbered, because a node's name could make the path too long for a Unix socket.
                directory = self._directory / f"node{next(self._numbers)}"
                arguments = [*self._agent_arguments, f"--relay={self._relays.get(name, 'auto')}"]
                self.nodes[name] = _Node(
                    host,
                    AgentProcess(name, host.namespace, directory, arguments),
                    Overlay(node, host) if self.datapath is Datapath.OVERLAY else None,
                    Redirector(host) if self.datapath is Datapath.REDIRECT else None,
                )
            self.nodes[name].agent.start()
        for started in self.nodes.values():
            started.agent.wait_until_started()

    def _add_pods(self, pods: list[Pod], nodes: dict[str, Node]) -> None:
        gateways = {}
        for name, node in self.nodes.items():
            own = [pod for pod in pods if pod.node == name]
            gateways[name] = POD_GATEWAYS | (bridge_addresses(nodes[name]) if node.overlay else {})
            addresses, mtu = [pod.addresses for pod in own], OVERLAY_MTU if node.overlay else None
            hosts = self._fabric.add_pods(node.host, nodes[name].pod_networks, addresses, gateways[name], mtu)
            if node.redirector:
                node.redirector.add_pods(hosts)
            self._sandboxes |= {pod.ref: _Sandbox(pod, host) for pod, host in zip(own, hosts, strict=True)}
        self._add_requests |= {pod.ref: _add_request(self._sandboxes[pod.ref], gateways[pod.node]) for pod in pods}
        self._call_agents((pod.node, self._add_requests[pod.ref]) for pod in pods)

    def _translate_services(self, nodes: dict[str, Node]) -> None:
        for name, node in nodes.items():
            namespace, rules = self.nodes[name].host.namespace, service_rules(self._cluster, node)
            if self._service_rules.get(namespace) != rules:
                with namespace.entered():
                    nftables.run(rules)
                self._service_rules[namespace] = rules
            redirector = self.nodes[name].redirector
            if redirector:
                redirector.translate_services(self._cluster, node)
        routes = balancer_routes(self._cluster)
        self._fabric.route_to_nodes({address: self.nodes[node.ref.name].host for address, node in routes.items()})

    def _remove_pods(self, refs: list[Ref]) -> None:
        gone = [self._sandboxes.pop(ref) for ref in refs]
        for ref in refs:
            self._add_requests.pop(ref, None)
        # Remove the link before the processes, as when a machine fails, so that the pod's peers get no FIN.
        for name, node in self.nodes.items():
            hosts = [host for pod, host in gone if pod.node == name]
            if node.redirector:
                node.redirector.remove_pods(hosts)
            self._fabric.unplug_pods(node.host, hosts)
        self._release([host for _, host in gone])

    def _remove_nodes(self, names: list[str]) -> None:
        for name in names:
            node = self.nodes[name]
            node.agent.stop()
            if node.redirector:
                node.redirector.close()
        self._remove_hosts([self.nodes.pop(name).host for name in names])

    def _remove_outside_hosts(self, addresses: set[Address]) -> None:
        self._remove_hosts([self._outside.pop(address) for address in addresses])

    def _remove_hosts(self, hosts: list[LabHost]) -> None:
        self._fabric.unplug_hosts(hosts)
        self._release(hosts)

    def _release(self, hosts: list[LabHost]) -> None:
        agents = [pid for node in self.nodes.values() if (pid := node.agent.pid)]
        end_processes_in([host.namespace for host in hosts], spared=agents)
        for host in hosts:
            host.namespace.close()

    def _call_agents(self, requests: Iterable[tuple[str, protocol.Request]]) -> dict[str, protocol.Reply]:
        """Send each request to its node's agent, and only then wait for the replies. Raises with all their errors.

        Returns each node's last reply.
        """
        replies = {}
        calls = []
        errors = []
        try:
            for node, request in requests:
                calls.append((node, protocol.Call(self.nodes[node].agent.directory, request)))
        except WatchwordError as error:
            errors.append(self.nodes[node].agent.explain(error))
        for node, call in calls:
            try:
                replies[node] = call.wait()
            except WatchwordError as error:
                errors.append(self.nodes[node].agent.explain(error))
        if errors:
            raise WatchwordError("\n".join(dict.fromkeys(errors)))
        return replies


def _pods_to_run(cluster: Cluster) -> dict[Ref, Pod]:
    """The pods that need a network namespace. Raises if a pod's or a node's address is unusable, or is used twice."""
    pods = {}
    for pod in cluster.every(Pod):
        replaced = pod.terminating and any(cluster.endpoint(address).pod != pod for address in pod.addresses)
        if not (pod.finished or pod.host_network or replaced):
            pods[pod.ref] = pod
    holders: list[Node | Pod] = [*cluster.every(Node), *pods.values()]
    owners: dict[Address, Ref] = {}
    for holder in holders:
        for address in holder.addresses:
            check_usable(address)
            other = owners.setdefault(address, holder.ref)
            if other != holder.ref:
                raise WatchwordError(f"{other.kind} {other} and {holder.ref.kind} {holder.ref} both have {address}")
    return pods


def _check_overlay_addresses(cluster: Cluster) -> None:
    """Raises if a pod or a node has one of the addresses that a node takes for the overlay."""
    for node in cluster.every(Node):
        for address in overlay_addresses(node):
            end = cluster.endpoint(address)
            if end.pod or (end.node and address in end.node.addresses):
                raise WatchwordError(
                    f"with the overlay datapath, node {node.ref.name} takes {address} from its podCIDR,"
                    " so no pod or node can have that address"
                )


def _is_same_node(running: _Node, wanted: Node | None) -> bool:
    if wanted is None or wanted.addresses != running.host.addresses:
        return False
    return running.overlay is None or running.overlay.addresses == overlay_addresses(wanted)


def _is_same_sandbox(running: Pod, wanted: Pod | None) -> bool:
    return wanted is not None and all(
        getattr(running, field) == getattr(wanted, field) for field in ("instance", "node", "addresses")
    )


def _add_request(sandbox: _Sandbox, gateways: dict[int, Address]) -> protocol.Add:
    pod, host = sandbox
    return protocol.Add(
        sandbox=host.uplink,
        namespace=pod.ref.namespace,
        name=pod.ref.name,
        uid=pod.uid,
        netns=host.namespace.path,
        addresses=tuple(map(str, host.addresses)),
        gateways=tuple(str(gateways[version]) for version in host.versions),
    )
