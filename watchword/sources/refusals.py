"""The field for which a TrustDomain is refused."""

from collections.abc import Iterable, Iterator
from typing import Any

from policy.addresses import AddressSet
from policy.cluster import Cluster
from policy.objects import Ref, TrustDomain
from policy.readers.field import Field, FieldPath
from policy.readers.values import read_networks


def refusals(
    cluster: Cluster, manifests: Iterable[tuple[object, dict[str, Any]]]
) -> Iterator[tuple[Ref, FieldPath, str]]:
    kept = {each.ref: each.networks for each in cluster.federation.domains}
    for found, document in manifests:
        if not (isinstance(found, TrustDomain) and (reason := cluster.federation.refusals.get(found.ref))):
            continue
        if found.ref not in kept:
            yield found.ref, ("metadata", "name"), f"{reason}; if this cluster's is another, give --trust-domain"
            continue
        overlap = next((found.networks - kept[found.ref]).members())
        entries = Field(document)["spec"]["networks"].items()
        entry = next(each for each in entries if overlap in AddressSet.of(read_networks([each])))
        yield found.ref, entry.path, f"{reason}; write networks that hold none of them"
