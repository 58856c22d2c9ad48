"""What the input says of the cluster's pods and addresses, and which names and addresses the rules mention."""

import functools
import re
from collections.abc import Iterable, Sequence
from ipaddress import ip_network
from typing import Any

from msgspec.structs import replace

from identity.spiffe import SpiffeID
from policy.addresses import Address, AddressSet, Network
from policy.objects import STATIC_ACCOUNT, Namespace, Node, Pod, PodPool, Ref, Service, ServiceAccount, TrustDomain
from policy.readers.controllers import Controller, read_owner, template_for
from policy.readers.field import Field
from policy.rules import Policy, Tier
from policy.selectors import Labels, Selector
from watchword.analysis.importer.labels import LabelTests
from watchword.analysis.importer.model import Candidate, Counterpart, PeerTest, PodTest, Truth, all_of
from watchword.analysis.placement import manifest_of
from watchword.analysis.workloads import stand_ins, workloads_of
from watchword.sources.files import Manifest

IMPORTED_LABEL = "watchword.dev/imported"
ALL_ADDRESSES = AddressSet.of(map(ip_network, ("0.0.0.0/0", "::/0")))
# Where pods are taken to be if the input does not say. It is also Linkerd's default for `clusterNetworks`.
PRIVATE_NETWORKS = AddressSet.of(
    map(ip_network, ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fd00::/8"))
)
_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")  # what the API server accepts


class Inventory:
    """The pods that selectors are tried on. The engines' readers tell it each name and network that a rule mentions."""

    def __init__(self, manifests: Sequence[Manifest], trust_domain: str, pod_networks: Iterable[Network]) -> None:
        self.trust_domain = trust_domain
        self.objects = {found.ref: found for found, _ in manifests}
        self._documents = {found.ref: document for found, document in manifests}
        self.pods = self._read_pods(manifests)
        self.pod_addresses, self.knows_pod_addresses = self._pod_addresses(pod_networks)
        # The namespaces that exist, as opposed to those that a rule only names.
        self.existing = {ref.name if ref.kind == "Namespace" else ref.namespace for ref in self.objects} - {""}
        self.foreign_domains: dict[str, AddressSet | None] = {
            found.ref.name: found.networks
            for found in self.objects.values()
            if isinstance(found, TrustDomain) and found.ref.name != trust_domain
        }
        self.foreign_identities: set[SpiffeID] = set()
        self.address_sets: set[AddressSet] = set()
        self._namespaces: set[str] = set()
        self._accounts: set[tuple[str, str]] = set()
        self._accounts_anywhere: list[tuple[PodTest, set[str]]] = []

    def metadata(self, ref: Ref, key: str) -> Labels:
        """An object's labels or annotations. They are empty if the object is not in the input."""
        return _texts(Field(self._documents.get(ref))["metadata"][key])

    def own_policies(self) -> list[Policy]:
        """Watchword's policies, except those of an earlier import, which this one replaces."""
        return [
            found
            for ref, found in sorted(self.objects.items())
            if isinstance(found, Policy) and found.tier in (Tier.IDENTITY, Tier.CLUSTER_IDENTITY)
            if IMPORTED_LABEL not in self.metadata(ref, "labels")
        ]

    def placeholder(self, namespace: str | None, account: str | None = None) -> Candidate:
        found = self.objects.get(Ref("Namespace", "", namespace or ""))
        ref = Ref("ServiceAccount", namespace or "", account or "")
        return Candidate(
            namespace,
            account,
            namespace_labels=found.labels if isinstance(found, Namespace) else None,
            account_labels=self.metadata(ref, "labels") if isinstance(self.objects.get(ref), ServiceAccount) else None,
        )

    def mention(self, namespace: str, account: str | None = None) -> None:
        """Make a namespace or a ServiceAccount a class of its own. Nothing can have a name that is not valid."""
        if _NAME.fullmatch(namespace):
            self._namespaces.add(namespace)
            if account and _NAME.fullmatch(account):
                self._accounts.add((namespace, account))

    def mention_foreign(self, identity: SpiffeID) -> None:
        if identity.trust_domain != self.trust_domain:
            self.foreign_domains.setdefault(identity.trust_domain, None)
            if identity.path:
                self.foreign_identities.add(identity)

    def accounts(self) -> dict[str, list[str]]:
        """Every namespace that exists or is mentioned, with the ServiceAccounts that have pods or are mentioned."""
        found: dict[str, set[str]] = {namespace: set() for namespace in sorted(self.existing | self._namespaces)}
        of_pods = ((pod.namespace, pod.account) for pod in self.pods if pod.namespace and pod.account)
        for namespace, account in (*self._accounts, *of_pods):
            found[namespace].add(account)
        for namespace, accounts in found.items():
            unnamed = self.placeholder(namespace)
            for test, names in self._accounts_anywhere:
                accounts.update(name for name in names if test(self.placeholder(namespace, name)) != test(unnamed))
        return {namespace: sorted(accounts - {STATIC_ACCOUNT}) for namespace, accounts in found.items()}

    def selecting(self, test: PodTest, tests: LabelTests, others: Sequence[Candidate] = ()) -> PodTest:
        """Complete a selector's test, by saying what it makes of the pods that are not in the input.

        Their labels are unknown, so any selector may match them. But if a selector matches something in the input, and
        would not match a pod with no labels, the input is taken to hold all that it is meant for. `others` are further
        things that it can match.
        """
        for namespace in tests.namespaces:
            self.mention(namespace)
        names = set(filter(_NAME.fullmatch, tests.accounts))
        if names:
            self._accounts_anywhere.append((test, names))

        @functools.cache
        def matches_something() -> bool:
            empty = map(self.placeholder, self.existing)
            return any(map(test, (*self.pods, *others))) or Truth.YES in map(test, empty)

        def completed(pod: Candidate) -> Truth:
            answer = test(pod)
            if answer is Truth.MAYBE and pod.is_placeholder and not test(_unlabelled(pod)) and matches_something():
                return Truth.NO
            return answer

        return completed

    def selected_by(self, selector: Selector, namespace: str | None) -> PodTest:
        """The pods that a Kubernetes label selector matches, in one namespace or in all."""
        tests = LabelTests()
        within = [tests.in_namespace(namespace)] if namespace else []
        return self.selecting(all_of([*within, tests.of_selector(selector)]), tests)

    def service(self, namespace: str, name: str) -> Service | None:
        """A Service whose endpoints are the pods that it selects. None for any other, or if it is not in the input."""
        found = self.objects.get(Ref("Service", namespace, name))
        return found if isinstance(found, Service) and found.selector is not None else None

    def within(self, networks: AddressSet) -> PeerTest:
        """The peers whose address is in these networks. A pod may get any address of the pod networks."""
        self.address_sets.add(networks)

        @functools.cache
        def holds(addresses: AddressSet | None) -> Truth:
            if addresses is None:
                return Truth.of(networks == ALL_ADDRESSES)
            outside = addresses - networks
            return Truth.NO if outside == addresses else Truth.MAYBE if outside.size else Truth.YES

        of_pods = holds(self.pod_addresses)

        def test(peer: Counterpart) -> Truth:
            if peer.trust_domain and peer.addresses is None:  # a rule names it, and it may be anywhere
                return holds(ALL_ADDRESSES)
            return of_pods if peer.pod else holds(peer.addresses)

        return test

    def _read_pods(self, manifests: Sequence[Manifest]) -> list[Candidate]:
        """One pod for each kind of replica, with stand-ins for the controllers that have none."""
        made = {manifest.object.ref: manifest for manifest in map(manifest_of, stand_ins(manifests))}
        found: dict[object, Candidate] = {}
        for workload in workloads_of([*manifests, *made.values()]):
            for pod in workload.pods:
                if pod.host_network:  # it counts as its node
                    continue
                document = self._documents.get(pod.ref)
                origin = pod.ref if document else self._template_holder(made[pod.ref])
                source = Field(document) if document else template_for(pod, Field(self._documents[origin]))
                known = replace(
                    self.placeholder(pod.ref.namespace, pod.service_account),
                    labels=pod.labels,
                    annotations=_texts(source["metadata"]["annotations"]),
                    ports=pod.ports,
                    source=(origin, source["metadata"].path),
                )
                traits = (*sorted(pod.labels.items()), None, *sorted(known.annotations.items()))
                found.setdefault((workload.ref, pod.service_account, pod.ports, traits), known)
        return list(found.values())

    def _template_holder(self, stand_in: Manifest) -> Ref:
        """The controller whose manifest has the template that a stand-in was made from."""
        owner = read_owner(stand_in.object.ref, stand_in.document)
        assert owner is not None
        controller = self.objects[owner]
        return (controller.template_of if isinstance(controller, Controller) else None) or owner

    def _pod_addresses(self, configured: Iterable[Network]) -> tuple[AddressSet, bool]:
        """Where pods can be, and whether that is known. It is not if a pod lies outside the declared networks."""
        networks = list(configured)
        addresses: list[Address] = []
        for found in self.objects.values():
            match found:
                case Node(pod_networks=declared) | PodPool(networks=declared):
                    networks += declared
                case Pod(host_network=False, finished=False):
                    addresses += found.addresses
        known, strays = AddressSet.of(networks), AddressSet.of(addresses) - AddressSet.of(networks)
        return (known, True) if networks and not strays.size else (known | strays | PRIVATE_NETWORKS, False)


def _texts(field: Field) -> dict[str, str]:
    entries: dict[str, Any] = field.value if isinstance(field.value, dict) else {}
    return {key: str(value) for key, value in entries.items()}


def _unlabelled(pod: Candidate) -> Candidate:
    return replace(pod, labels={}, namespace_labels=pod.namespace_labels or {}, account_labels=pod.account_labels or {})
