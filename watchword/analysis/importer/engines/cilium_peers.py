"""Reads the selectors and peers of Cilium's rules."""

from collections.abc import Iterator
from ipaddress import ip_network

from policy.addresses import AddressSet
from policy.flow import Direction
from policy.readers.field import Field, quote
from policy.readers.values import read_selector
from policy.selectors import EVERYTHING, Selector
from watchword.analysis.importer.engines.fields import read_address_set, texts
from watchword.analysis.importer.engines.kubernetes import is_outside
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.labels import Holder, LabelKey, LabelTests, namespace_key
from watchword.analysis.importer.model import (
    Candidate,
    Counterpart,
    PeerTest,
    PodTest,
    Truth,
    all_of,
    always,
    any_of,
    perhaps,
    pods_that,
)

# The keys that name peers, without their "from" or "to".
PEER_KINDS = ("Endpoints", "Entities", "CIDR", "CIDRSet", "Nodes", "Groups", "FQDNs", "Services")
_NAMESPACE, _NAMESPACE_LABELS = "io.kubernetes.pod.namespace", "io.cilium.k8s.namespace.labels."
# By default, Cilium leaves the labels that start like this out of a pod's identity.
_IGNORED_LABELS = (
    *("io.kubernetes", "kubernetes.io", "beta.kubernetes.io", "k8s.io", "io.cilium.", "annotation."),
    *("pod-template-generation", "pod-template-hash", "controller-revision-hash", "controller-uid", "etcd_node"),
    *("statefulset.kubernetes.io/", "apps.kubernetes.io/pod-index", "batch.kubernetes.io/", "topology.kubernetes.io"),
)
_NO_POD = Candidate("", "", {}, {}, {})  # what a selector sees of a node or an outside address
_WORLDS = {"world-ipv4": "0.0.0.0/0", "world-ipv6": "::/0"}


def _source_and_name(key: str) -> tuple[str, str]:
    source, _, name = key.rpartition(":")
    return source, name


def _key_of(key: str) -> LabelKey:
    source, name = _source_and_name(key)
    if source not in ("", "k8s", "any"):
        return LabelKey(Holder.NONE if source == "reserved" else Holder.UNKNOWN)
    if name == _NAMESPACE:
        return LabelKey(Holder.NAMESPACE_NAME)
    if name == "io.cilium.k8s.policy.serviceaccount":
        return LabelKey(Holder.ACCOUNT_NAME)
    if name.startswith(_NAMESPACE_LABELS):
        return namespace_key(name.removeprefix(_NAMESPACE_LABELS))
    return LabelKey(Holder.UNKNOWN if name.startswith(_IGNORED_LABELS) else Holder.POD, name)


def _is_node(peer: Counterpart) -> Truth:
    return Truth.of(peer.node)


def _is_no_pod(peer: Counterpart) -> Truth:
    return Truth.of(not peer.pod)


class CiliumPeerReader:
    """Reads peers for one policy. `doubts` collects why the last rule's peers may be fewer than its test says."""

    def __init__(self, inventory: Inventory, namespace: str) -> None:
        self.doubts: list[str] = []
        self._inventory, self._namespace = inventory, namespace

    def subject(self, field: Field) -> PodTest:
        """In a namespaced policy, Cilium overwrites the namespace that `matchLabels` names under the source k8s."""
        requirements, key = list(read_selector(field).requirements), f"k8s:{_NAMESPACE}"
        if self._namespace and field["matchLabels"][key].present:
            requirements.remove(next(requirement for requirement in requirements if requirement.key == key))
        return self._pods(Selector(tuple(requirements)), self._namespace)

    def peers(self, kind: str, field: Field, direction: Direction) -> PeerTest:
        """The peers in one of PEER_KINDS."""
        match kind:
            case "Endpoints":
                return any_of(self.endpoints(read_selector(item)) for item in field.items())
            case "Entities":
                return any_of(self._entities(field, direction))
            case "CIDR":
                return self._outside(read_address_set(field.items()))
            case "CIDRSet":
                return any_of(map(self._cidr_rule, field.items()))
            case "Services":
                return any_of(map(self._service, field.items()))
            case "Nodes":
                return any_of(all_of([_is_node, perhaps if item.value else always]) for item in field.items())
        self.doubts.append(f"has {field.path[-1]}, for which Watchword has no equivalent")
        return is_outside

    def endpoints(self, selector: Selector) -> PeerTest:
        """A selector is for its policy's namespace, unless it says something of the namespace itself."""
        keys = [_source_and_name(requirement.key) for requirement in selector.requirements]
        if any(source == "reserved" for source, _ in keys):
            self.doubts.append("selects by a reserved label, for which Watchword has no equivalent")
            return any_of([pods_that(self._pods(selector, "")), _is_no_pod])
        names_namespace = any(name == _NAMESPACE or name.startswith(_NAMESPACE_LABELS) for _, name in keys)
        pods = self._pods(selector, "" if names_namespace else self._namespace)
        # A selector such as "not in this namespace" holds for nodes and outside addresses, in some versions.
        others = min(Truth.MAYBE, pods(_NO_POD)) if names_namespace else Truth.NO
        return lambda peer: pods(peer.pod) if peer.pod else others

    def _pods(self, selector: Selector, namespace: str) -> PodTest:
        tests = LabelTests()
        within = [tests.in_namespace(namespace)] if namespace else []
        return self._inventory.selecting(all_of([*within, tests.of_selector(selector, _key_of)]), tests)

    def _outside(self, addresses: AddressSet) -> PeerTest:
        """A CIDR matches neither pods nor nodes."""
        return all_of([is_outside, self._inventory.within(addresses)])

    def _cidr_rule(self, entry: Field) -> PeerTest:
        if entry.mapping("cidr", "except", "cidrGroupRef", "cidrGroupSelector")["cidr"].present:
            return self._outside(read_address_set([entry["cidr"]]) - read_address_set(entry["except"].items()))
        self.doubts.append("names a CiliumCIDRGroup, which is not read")
        return is_outside

    def _service(self, entry: Field) -> PeerTest:
        named = entry.mapping("k8sService", "k8sServiceSelector")["k8sService"].mapping("serviceName", "namespace")
        namespace = named["namespace"].text()
        service = self._inventory.service(namespace, named["serviceName"].text())
        if service:
            return pods_that(self._inventory.selected_by(service.selector or EVERYTHING, namespace))
        self.doubts.append("names Services whose pods the input does not show")
        return always

    def _entities(self, field: Field, direction: Direction) -> Iterator[PeerTest]:
        names = texts(field)
        for name in names:
            if name == "all":
                yield always
            elif name == "world":
                yield is_outside
            elif name in _WORLDS:
                yield self._outside(AddressSet.of([ip_network(_WORLDS[name])]))
            elif name in ("cluster", "cluster-mesh"):
                yield lambda peer: Truth.of(peer.pod or peer.node)
            elif name in ("host", "remote-node"):
                # A pod's own node may always reach it, so only `remote-node` makes a difference to ingress.
                if direction is Direction.EGRESS:
                    yield all_of([_is_node, always if {"host", "remote-node"} <= set(names) else perhaps])
                elif name == "remote-node":
                    yield _is_node
            elif name == "kube-apiserver":
                yield all_of([_is_no_pod, perhaps])
            elif name not in ("none", "init", "health"):  # these are no workloads
                self.doubts.append(f"has the entity {quote(name)}, for which Watchword has no equivalent")
                yield always
