"""Which pods are another mesh's, and how policy is widened for the HBONE links that hide their ports."""

import itertools
import os
from ipaddress import ip_address

import pytest
from msgspec.structs import replace

from policy.ambient import decide_link, for_links, is_link
from policy.cluster import Cluster, policies_of
from policy.decide import decide
from policy.events import Deleted
from policy.federation import HBONE_PORT
from policy.flow import Direction, Flow
from policy.objects import Mesh, OtherMesh, Pod
from policy.ports import Protocol
from policy.readers.document import read_document
from policy.readers.fast_path import read_common_case
from tests import manifests as m
from tests.federated import PARTNER, local_domain, partner
from tests.policy.test_fast_path import POD
from tests.random_clusters import RandomMeshes
from watchword.analysis.placement import manifest_of

# For a longer search: WATCHWORD_SEEDS=1-2000 pytest tests/policy/test_ambient.py
FIRST_SEED, LAST_SEED = map(int, os.environ.get("WATCHWORD_SEEDS", "1-60").split("-"))
ADDRESS = ip_address("10.244.1.10")
WEB = m.pod("shop/web", "node-a", str(ADDRESS))
LINKERD = "linkerd.io/inject"


@pytest.mark.parametrize(
    ("labels", "annotations", "mesh"),
    [
        ({}, {}, None),
        (m.AMBIENT, {}, OtherMesh.ISTIO_AMBIENT),
        (m.NOT_AMBIENT, {}, None),
        ({"istio-injection": "enabled"}, {}, OtherMesh.ISTIO_SIDECARS),
        ({"istio.io/rev": "canary"}, {}, OtherMesh.ISTIO_SIDECARS),
        ({"istio.io/rev": "canary", "istio-injection": "disabled"}, {}, None),
        ({"istio.io/rev": "canary", **m.AMBIENT}, {}, OtherMesh.ISTIO_AMBIENT),
        ({}, {LINKERD: "enabled"}, OtherMesh.LINKERD),
        ({}, {LINKERD: "ingress"}, OtherMesh.LINKERD),
        ({}, {LINKERD: "disabled"}, None),
        ({LINKERD: "enabled"}, m.AMBIENT, None),  # each is in the wrong place
    ],
)
def test_a_namespace_gives_its_pods_to_another_mesh(labels, annotations, mesh):
    found, problems = read_document(m.document("v1", "Namespace", "shop", labels, annotations))
    assert (found.other_mesh, problems) == (mesh, [])


@pytest.mark.parametrize(("value", "redirected"), [("enabled", True), ("pending", False), ("disabled", False)])
def test_both_readers_see_istios_annotation(value, redirected):
    pod = m.annotated(POD, {"ambient.istio.io/redirection": value})
    assert read_common_case(pod).istio_redirected is read_document(pod).object.istio_redirected is redirected


def test_only_an_ambient_domain_may_do_without_networks():
    assert read_document(local_domain()).object.ambient
    assert read_document(local_domain("198.51.100.0/24")).object.networks.size == 256
    assert not read_document(partner()).object.ambient
    for document, field in ((local_domain(ambient=False), "networks"), (local_domain(ambient="true"), "ambient")):
        found, problems = read_document(document)
        assert (found, problems[0].path) == (None, ("spec", field))


@pytest.mark.parametrize(
    ("namespace", "annotated", "covered", "standing"),
    [
        (m.namespace("shop", **m.AMBIENT), True, True, "ambient"),
        (m.namespace("shop", **m.AMBIENT), True, False, None),
        (m.namespace("shop", **m.AMBIENT), False, True, None),
        (m.namespace("shop"), True, True, "ambient"),
        (m.namespace("shop", "enforce"), True, True, "enrolled"),  # nothing on a pod takes it out of our mesh
        (m.namespace("shop", "enforce", **m.AMBIENT), False, True, "ambient"),  # nor lets it fall back to plaintext
        (m.namespace("shop", "enforce", **m.AMBIENT), True, False, None),
        (m.namespace("shop", "enforce", **{"istio-injection": "enabled"}), False, True, None),
    ],
)
def test_a_pod_is_enrolled_or_ambient_or_neither(namespace, annotated, covered, standing):
    cluster = m.cluster_of(namespace, m.annotated(WEB) if annotated else WEB, *[local_domain()] * covered)
    end = cluster.endpoint(ADDRESS)
    assert (end.enrolled, end.ambient) == (standing == "enrolled", standing == "ambient")
    assert (end.mesh is Mesh.ENFORCE) == ("enforce" in str(namespace))
    assert end.fields().get("ambient", False) == end.ambient


def test_a_domain_that_is_refused_covers_no_ambient_pod():
    pod, domain = (manifest_of(each).object for each in (m.annotated(WEB), local_domain()))
    assert Cluster([pod, domain]).endpoint(ADDRESS).ambient
    assert not Cluster([pod, domain], shared_trust_domain=False).endpoint(ADDRESS).ambient
    assert not Cluster([pod, domain], trust_domain=PARTNER).endpoint(ADDRESS).ambient


def test_the_pods_are_decided_again_when_the_ambient_domain_comes_and_goes():
    cluster, domain = m.cluster_of(m.annotated(WEB)), manifest_of(local_domain()).object
    steps = [
        (domain, {ADDRESS}, True),
        (manifest_of(local_domain("198.51.100.0/24")).object, set(), True),
        (manifest_of(local_domain("198.51.100.0/24", ambient=False)).object, {ADDRESS}, False),
        (domain, {ADDRESS}, True),
        (Deleted(domain.ref), {ADDRESS}, False),
    ]
    for event, addresses, ambient in steps:
        change = cluster.apply(event)
        assert (change.policies, change.addresses, cluster.endpoint(ADDRESS).ambient) == (True, addresses, ambient)


class Widened:
    """A cluster whose policies are as a table applies them to links."""

    def __init__(self, cluster, direction):
        self._cluster, self._direction = cluster, direction

    def __getattr__(self, name):
        return getattr(self._cluster, name)

    def policies_for(self, subject):
        tiers = self._cluster.policies_for(subject).items()
        return {tier: for_links(policies, self._direction) for tier, policies in tiers}


def test_a_table_admits_every_link_on_which_some_connection_is_allowed():
    seen = set()
    for seed in range(FIRST_SEED, LAST_SEED + 1):
        cluster = m.cluster_of(*RandomMeshes(seed).documents)
        ends = [cluster.endpoint(address) for pod in cluster.every(Pod) for address in pod.addresses[:1]]
        for source, destination, direction in itertools.product(ends, ends, Direction):
            link = Flow.new(source, destination, Protocol.TCP, HBONE_PORT)
            if is_link(cluster, link):
                wanted, widened = decide_link(cluster, link, direction), Widened(cluster, direction)
                # A table sees no certificate, so it must come to the same answer without one.
                admitted = [
                    decide(widened, each, direction)
                    for each in (link, replace(link, mtls=False, predates_enrolment=True))
                ]
                policies = list(policies_of(cluster.policies_for(link.subject(direction))))
                assert not wanted.allowed or all(each.allowed for each in admitted), (seed, direction, link, policies)
                seen.add((wanted.allowed, admitted[0].allowed))
    assert seen >= {(True, True), (False, False)}


def test_a_service_peer_admits_no_link_to_another_namespace():
    """This is a documented limit. To widen a Service to every pod would let a tenant's annotation open port 15008."""
    to_service = m.egress("Allow", {"service": {"namespace": "shop", "name": "db"}})
    cluster = m.cluster_of(
        *(m.namespace("shop", "audit"), WEB, m.annotated(m.pod("old/db", "node-a", "10.244.1.20")), local_domain()),
        *(m.service("shop/db", None, [{"port": 5432}]), m.endpoint_slice("shop/db", ["10.244.1.20"], 5432)),
        m.identity_policy("shop/out", isolate=["Egress"], egress=[to_service]),
    )
    link = Flow.new(cluster.endpoint(ADDRESS), cluster.endpoint(ADDRESS + 10), Protocol.TCP, HBONE_PORT)
    assert decide_link(cluster, link, Direction.EGRESS).allowed
    assert not decide(Widened(cluster, Direction.EGRESS), link, Direction.EGRESS).allowed
