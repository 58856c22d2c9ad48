"""Keeps each local address's chains, and builds them again only when their inputs have changed."""

from enum import StrEnum
from typing import NamedTuple

from policy.addresses import Address
from policy.cluster import Cluster
from policy.flow import Direction, Endpoint
from policy.nftables.chains import DROP, ChainBuilder, ChainInputs, NodeChainBuilder
from policy.nftables.layout import Layout
from policy.nftables.node_facts import NodeFacts


class VerdictMap(StrEnum):
    """The maps that lead from a local pod's address to its chains. Each exists once for each IP version."""

    EGRESS = "egress"
    INGRESS = "ingress"
    FROM_NODE = "node"  # ingress from the pod's own node, under `nodeTraffic: kubelet`


class _CachedChains(NamedTuple):
    inputs: ChainInputs
    layout: Layout  # only this address's chains, and the sets that they use
    verdicts: dict[VerdictMap, str]


class ChainCache:
    """The chains of the node's pods, by address."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._cached: dict[Address, _CachedChains] = {}

    def lay_out(self, layout: Layout, host: NodeFacts) -> dict[Address, dict[VerdictMap, str]]:
        """Add every local address's chains and sets to the layout, and return its entries in the verdict maps."""
        # A pod's link can outlast the pod. No policy selects it then, so its traffic is dropped.
        abandoned = {address for link in host.links if not link.owned for address in link.addresses}
        abandoned -= {address for link in host.links if link.owned for address in link.addresses}
        pods = (pod for pod in self._cluster.pods_on(host.node) if not pod.host_network)
        verdicts, cached = {}, {}
        for address in abandoned.union(*(pod.addresses for pod in pods)):
            end = self._cluster.endpoint(address)
            if end.pod and end.pod.node != host.node:  # the address has passed to a pod on another node
                continue
            if address in abandoned:
                verdicts[address] = dict.fromkeys(VerdictMap, DROP)
            else:
                chains = cached[address] = self._chains_of(end, host)
                layout.include(chains.layout)
                verdicts[address] = chains.verdicts
        self._cached = cached
        return verdicts

    def _chains_of(self, end: Endpoint, facts: NodeFacts) -> _CachedChains:
        inputs = self._inputs_of(end, facts)
        cached = self._cached.get(end.address)
        if cached and cached.inputs == inputs:
            return cached
        layout = Layout()
        verdicts = {VerdictMap(direction): ChainBuilder(layout, inputs, direction).verdict() for direction in Direction}
        if inputs.node:
            verdicts[VerdictMap.FROM_NODE] = NodeChainBuilder(layout, inputs, inputs.node).verdict()
        return _CachedChains(inputs, layout, verdicts)

    def _inputs_of(self, end: Endpoint, facts: NodeFacts) -> ChainInputs:
        cluster = self._cluster
        return ChainInputs(
            subject=end,
            tiers=cluster.policies_for(end),
            captured=end.address in facts.captured,
            held=facts.held,
            observing=facts.observing,
            node=cluster.node_endpoint(facts.node, end.address.version) if cluster.kubelet_only else None,
            federated=facts.federated,
            reachable=facts.reachable_from(cluster, end),
            edits_packets=facts.kernel.edits_packets,
            covers_ambient=cluster.federation.ambient is not None,
            recording=facts.recording,
        )
