"""Random policies of each engine, against a plain model of it.

An import must never allow more than the model does, and exactly the same if its exit status is 0. The verdicts are
those of `decide`, on the policies as they were printed.
"""

from random import Random

import pytest

from tests.platforms import every_platform
from tests.watchword.analysis.importer import istio_model, kubernetes_model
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


ENGINES = [istio, istio_and_kubernetes]


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 400), marks=every_platform)], ids=["few", "many"])
@pytest.mark.parametrize("engine", ENGINES)
def test_an_import_allows_no_more_and_the_same_when_it_says_so(engine, seeds):
    results = [engine(Random(seed)) for seed in seeds]
    exact = [(allowed, denied) for is_exact, allowed, denied in results if is_exact]
    print(f"{len(exact)} of {len(results)} were exact")
    # An import that denied everything, or that always exited 1, would pass the comparison.
    assert any(allowed and denied for allowed, denied in exact)
    assert len(exact) < len(results)
