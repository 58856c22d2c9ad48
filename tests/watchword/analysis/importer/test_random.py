"""Random policies of each engine, against a plain model of it.

An import must never allow more than the model does, and exactly the same if its exit status is 0. The verdicts are
those of `decide`, on the policies as they were printed.
"""

from random import Random

import pytest

from tests.platforms import every_platform
from tests.watchword.analysis.importer import calico_model, cilium_model, istio_model, kubernetes_model, linkerd_model
from tests.watchword.analysis.importer import worlds as w


def istio(random):
    policies = istio_model.random_policies(random)
    return w.compare(w.World(random), policies, lambda connection, _: istio_model.allows(policies, connection))


def istio_and_kubernetes(random):
    policies = istio_model.random_policies(random)
    native = kubernetes_model.random_network_policies(random) + kubernetes_model.random_admin_policies(random)
    return w.compare(
        w.World(random),
        policies + native,
        lambda connection, before: istio_model.allows(policies, connection) and before(),
    )


def linkerd(random):
    policies = linkerd_model.random_policies(random)
    world = w.World(random, lambda: linkerd_model.random_annotations(random))
    return w.compare(world, policies, lambda connection, _: linkerd_model.allows(policies, connection))


def calico(random):
    policies, native = calico_model.random_policies(random), kubernetes_model.random_network_policies(random)
    world = w.World(random)
    namespaces = {end.namespace: end.namespace_labels for end in world.ends}

    def allows(connection, _):
        return calico_model.allows(policies, native, namespaces, connection)

    return w.compare(world, policies + native, allows, BOTH_WAYS, icmp=True)


def cilium(random):
    policies, native = cilium_model.random_policies(random), kubernetes_model.random_network_policies(random)

    def allows(connection, before):
        # Where no policy of Cilium's own applies, NetworkPolicy is Watchword's to judge.
        return cilium_model.allows(policies, native, connection, before)

    return w.compare(w.World(random), policies + native, allows, BOTH_WAYS, icmp=True)


def istio_and_cilium(random):
    mesh, network = istio_model.random_policies(random), cilium_model.random_policies(random)

    def allows(connection, before):
        return istio_model.allows(mesh, connection) and cilium_model.allows(network, [], connection, before)

    return w.compare(w.World(random), mesh + network, allows)


BOTH_WAYS = ("ingress", "egress")
ENGINES = [istio, istio_and_kubernetes, linkerd, calico, cilium, istio_and_cilium]


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 150), marks=every_platform)], ids=["few", "many"])
@pytest.mark.parametrize("engine", ENGINES)
def test_an_import_allows_no_more_and_the_same_when_it_says_so(engine, seeds):
    results = [engine(Random(seed)) for seed in seeds]
    exact = [(allowed, denied) for is_exact, allowed, denied in results if is_exact]
    print(f"{len(exact)} of {len(results)} were exact")
    # An import that denied everything, or that always exited 1, would pass the comparison.
    assert any(allowed and denied for allowed, denied in exact)
    assert len(exact) < len(results)
