"""Completes manifests with what a real cluster would add: pods, nodes, addresses and UIDs.

Policy is decided on addresses, but the manifests in a repository have none. `place` makes up only what is missing, and
always in the same way. Given an earlier result, it keeps what it made up then, so that `diff` sees no false change and
`lab apply` does not move the pods that are running.
"""

import itertools
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from policy.addresses import Address, Network
from policy.objects import MESH_LABEL, Mesh, Namespace, Node, Pod, Ref
from policy.readers.field import Field
from watchword.analysis.address_pools import AddressPool, AddressPools
from watchword.analysis.entry_nodes import exposed_services
from watchword.analysis.workloads import stand_ins
from watchword.errors import WatchwordError
from watchword.sources.files import Manifest, read_manifest

_DEFAULT_NODES = ("node-a", "node-b")
_POD_PREFIXES = {4: 24, 6: 64}  # the usual length of a node's podCIDR, by IP version
# The offset of the first address to hand out in a network. By custom, the lowest ones belong to routers.
_FIRST_NODE, _FIRST_POD = 2, 10


def manifest_of(document: dict[str, Any]) -> Manifest:
    """Read a document that should be valid, such as one that Watchword made. Raises if it is not."""
    found, problems = read_manifest(document)
    if found is None:
        raise WatchwordError(f"a manifest cannot be read: {'; '.join(problem.message for problem in problems)}")
    return Manifest(found, document)


def with_namespace(manifest: Manifest) -> Manifest:
    """Write the object's namespace into its document, so that it reads the same under any default namespace."""
    namespace = manifest.object.ref.namespace
    return manifest._replace(
        document=_merged(manifest.document, metadata={"namespace": namespace} if namespace else {})
    )


def enrol_every_namespace(manifests: Sequence[Manifest], mesh: Mesh) -> list[Manifest]:
    """Set the mesh label of every namespace, declared or only used. A stricter label stays as it is."""
    by_ref = {manifest.object.ref: manifest for manifest in manifests}
    for ref in {Ref("Namespace", "", used.namespace) for used in by_ref if used.namespace} - by_ref.keys():
        by_ref[ref] = _blank(ref)
    for ref, (found, document) in by_ref.items():
        if isinstance(found, Namespace) and found.mesh < mesh:
            by_ref[ref] = edited(document, metadata={"labels": {**found.labels, MESH_LABEL: mesh.name.lower()}})
    return list(by_ref.values())


def place(
    manifests: Sequence[Manifest], previous: Sequence[Manifest] = (), pod_space: Sequence[Network] = ()
) -> list[Manifest]:
    """Give pods to controllers, nodes to live pods, and addresses to pods and nodes.

    `previous` is an earlier result, whose made-up values are kept. `pod_space` holds the networks from which missing
    podCIDRs are taken.
    """
    manifests = [*manifests, *map(manifest_of, stand_ins(manifests))]
    placement = _Placement(manifests, previous, pod_space)
    placed = {manifest.object.ref: with_namespace(manifest) for manifest in manifests}
    for name, addresses in placement.node_addresses.items():
        ref = Ref("Node", "", name)
        listed = [{"type": "InternalIP", "address": str(address)} for address in addresses]
        networks = [str(network) for network in placement.pod_networks[name]]
        document = (placed.get(ref) or _blank(ref, {"kubernetes.io/hostname": name})).document
        placed[ref] = edited(document, spec={"podCIDRs": networks}, status={"addresses": listed})

    for pod in placement.pods:
        if pod.uid and pod.node and pod.addresses:
            continue
        node, addresses = placement.node_of[pod.ref], placement.addresses_of[pod.ref]
        uid = pod.uid or str(uuid.uuid5(uuid.NAMESPACE_URL, f"{pod.ref} {pod.service_account} {node} {addresses}"))
        status = {"podIPs": [{"ip": str(address)} for address in addresses]}
        document = _merged(placed[pod.ref].document, metadata={"uid": uid}, spec={"nodeName": node}, status=status)
        placed[pod.ref] = Manifest(replace(pod, uid=uid, node=node, addresses=addresses), document)
    return list(placed.values())


class _Placement:
    """Works out each pod's node and addresses, and each node's addresses and pod networks."""

    def __init__(
        self, manifests: Sequence[Manifest], previous: Sequence[Manifest], pod_space: Sequence[Network]
    ) -> None:
        self._nodes = {node.ref.name: node for node, _ in manifests if isinstance(node, Node)}
        self._pools = AddressPools((obj for obj, _ in manifests), pod_space)
        previous = _still_clear(previous, self._pools)
        self._earlier_nodes = {node.ref.name: node for node, _ in previous if isinstance(node, Node)}
        self._earlier_pods = {pod.ref: pod for pod, _ in previous if isinstance(pod, Pod) and not pod.finished}
        tainted = {node.ref.name for node, document in manifests if isinstance(node, Node) and _is_tainted(document)}
        self._schedulable = [name for name in self._nodes if name not in tainted] or self._nodes or _DEFAULT_NODES
        self.pods = [pod for pod, _ in manifests if isinstance(pod, Pod) and not pod.finished]
        holders: list[Node | Pod] = [*self._nodes.values(), *self.pods]
        self._used = {address for holder in holders for address in holder.addresses}
        self._offsets_left: dict[tuple[Network, int], Iterator[int]] = {}
        self._versions = sorted({address.version for address in self._used}) or [4]

        # Put every pod on a node.
        self.node_of = self._schedule()
        names = dict.fromkeys([*self._nodes, *self.node_of.values()]) or dict.fromkeys(_DEFAULT_NODES)
        if not self._nodes and len(names) == 1 and exposed_services(manifests):
            # Add nodes, so that a client can enter by a node other than the pod's, and SNAT shows in the verdicts.
            names |= dict.fromkeys(_DEFAULT_NODES)

        # Give each pod an address from its node's pod network, making that network up where it is missing.
        self.pod_networks = {name: self._nodes[name].pod_networks if name in self._nodes else () for name in names}
        self.addresses_of = {pod.ref: pod.addresses or self._kept_addresses(pod) for pod in self.pods}
        needing_addresses = {self.node_of[pod.ref] for pod in self.pods if not (pod.addresses or pod.host_network)}
        self._make_up_networks([name for name in names if name in needing_addresses and not self.pod_networks[name]])
        for pod in self.pods:
            if not (self.addresses_of[pod.ref] or pod.host_network):
                networks = self.pod_networks[self.node_of[pod.ref]]
                self.addresses_of[pod.ref] = tuple(self._take(network, _FIRST_POD) for network in networks)

        # Give each node an address of every IP version that pods use. A hostNetwork pod shares its node's.
        self.node_addresses = {name: self._known_node_addresses(name) for name in names}
        versions = {address.version for addresses in self.addresses_of.values() for address in addresses}
        for name, known in self.node_addresses.items():
            missing = sorted((versions or set(self._versions)) - {address.version for address in known})
            networks = tuple(self._pools.network(AddressPool.NODES, version) for version in missing)
            self.node_addresses[name] += tuple(self._take(network, _FIRST_NODE) for network in networks)
        for pod in self.pods:
            if pod.host_network:
                self.addresses_of[pod.ref] = pod.addresses or self.node_addresses[self.node_of[pod.ref]]

    def _schedule(self) -> dict[Ref, str]:
        """Each pod's node. A pod that neither names nor implies one goes to the node that has the fewest pods."""
        node_of = {pod.ref: node for pod in self.pods if (node := pod.node or self._implied_node(pod))}
        load = Counter(node_of.values())
        for pod in self.pods:
            if pod.ref not in node_of:
                node_of[pod.ref] = min(self._schedulable, key=load.__getitem__)
                load[node_of[pod.ref]] += 1
        return node_of

    def _implied_node(self, pod: Pod) -> str | None:
        """The node whose addresses or pod networks hold the pod's address, or else the one that it was on before."""
        for name, node in self._nodes.items():
            for address in pod.addresses:
                if address in node.addresses or any(address in network for network in node.pod_networks):
                    return name
        earlier = self._earlier_pods.get(pod.ref)
        return earlier.node if earlier and (earlier.node in self._nodes or not self._nodes) else None

    def _kept_addresses(self, pod: Pod) -> tuple[Address, ...]:
        """The addresses that the pod had in the previous placement, if it is still on the same node."""
        earlier = self._earlier_pods.get(pod.ref)
        if earlier is None or earlier.node != self.node_of[pod.ref] or earlier.host_network or pod.host_network:
            return ()
        return self._reclaim(earlier.addresses)

    def _known_node_addresses(self, name: str) -> tuple[Address, ...]:
        """The node's declared addresses, those of its hostNetwork pods, and those that it had before."""
        declared = self._nodes[name].addresses if name in self._nodes else ()
        hosted = (pod for pod in self.pods if pod.host_network and self.node_of[pod.ref] == name)
        known = tuple(dict.fromkeys([*declared, *(address for pod in hosted for address in pod.addresses)]))
        earlier = self._earlier_nodes[name].addresses if name in self._earlier_nodes else ()
        versions = {address.version for address in known}
        return known + self._reclaim(tuple(address for address in earlier if address.version not in versions))

    def _make_up_networks(self, names: list[str]) -> None:
        """Give these nodes pod networks. Earlier ones are restored first, so that no other node takes them."""
        for name in names:
            earlier = self._earlier_nodes[name].pod_networks if name in self._earlier_nodes else ()
            self.pod_networks[name] = earlier if all(map(self._is_free, earlier)) else ()
        for name in names:
            size = _FIRST_POD + sum(node == name for node in self.node_of.values())
            self.pod_networks[name] = self.pod_networks[name] or tuple(
                self._free_network(version, size) for version in self._versions
            )

    def _free_network(self, version: int, size: int) -> Network:
        """An unused subnet of the pods' pool, with room for `size` addresses if the pool is large enough."""
        pool, length = self._pools.network(AddressPool.PODS, version), _POD_PREFIXES[version]
        length = max(pool.prefixlen, min(length, pool.max_prefixlen - size.bit_length()))
        candidates: Iterator[Network] = pool.subnets(new_prefix=length)
        for network in itertools.islice(candidates, 1, 1024):
            if self._is_free(network) and self._pools.are_clear([network]):
                return network
        raise WatchwordError(f"{pool} has no /{length} left for a node's pods; give every Node a podCIDR")

    def _is_free(self, network: Network) -> bool:
        taken = (other for networks in self.pod_networks.values() for other in networks)
        return not any(network[0] in other or other[0] in network for other in taken)

    def _reclaim(self, addresses: tuple[Address, ...]) -> tuple[Address, ...]:
        """Mark these addresses as used, and return them. If any is used already, return none."""
        if not self._used.isdisjoint(addresses):
            return ()
        self._used.update(addresses)
        return addresses

    def _take(self, network: Network, first: int) -> Address:
        """Take the first free address from the offset `first` on, and then from the start of the network."""
        # An address is never given back, so each search goes on from where the last one stopped.
        offsets = itertools.chain(range(first, network.num_addresses - 1), range(min(first, network.num_addresses)))
        for offset in self._offsets_left.setdefault((network, first), offsets):
            address = network[offset]
            if address not in self._used:
                self._used.add(address)
                return address
        raise WatchwordError(f"{network} has no address left; write a larger podCIDR")


def _still_clear(previous: Sequence[Manifest], pools: AddressPools) -> list[Manifest]:
    """The earlier nodes and pods, except those whose addresses, or whose node's, a TrustDomain has claimed."""
    nodes = (node for node, _ in previous if isinstance(node, Node))
    moved = {node.ref.name for node in nodes if not pools.are_clear([*node.addresses, *node.pod_networks])}

    def stays(obj: object) -> bool:
        if isinstance(obj, Pod):
            return obj.node not in moved and pools.are_clear(obj.addresses)
        return isinstance(obj, Node) and obj.ref.name not in moved

    return [manifest for manifest in previous if stays(manifest.object)]


def _is_tainted(node: dict[str, Any]) -> bool:
    return any(taint["effect"].value == "NoSchedule" for taint in Field(node)["spec"]["taints"].items())


def _blank(ref: Ref, labels: dict[str, str] | None = None) -> Manifest:
    return manifest_of({"apiVersion": "v1", "kind": ref.kind, "metadata": {"name": ref.name, "labels": labels}})


def edited(document: dict[str, Any], **sections: dict[str, Any]) -> Manifest:
    """The manifest with these fields set in its top-level sections, such as `spec={"nodeName": "a"}`."""
    return manifest_of(_merged(document, **sections))


def _merged(document: dict[str, Any], **sections: dict[str, Any]) -> dict[str, Any]:
    return document | {name: (document.get(name) or {}) | fields for name, fields in sections.items()}
