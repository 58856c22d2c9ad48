"""Finds the field that is to blame when a cluster refuses a TrustDomain, so that an error can point at it."""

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
    """Yield each refused TrustDomain, with the field and a message.

    One that may not have the cluster's own name is dropped altogether. Any other is kept without the addresses that it
    may not claim. If there are some, the entry of `networks` that holds the first is to blame, and otherwise its name.
    """
    kept = {domain.ref: domain.networks for domain in cluster.federation.domains}
    for found, document in manifests:
        if not isinstance(found, TrustDomain):
            continue
        reason = cluster.federation.refusals.get(found.ref)
        if not reason:
            continue
        if found.ref not in kept:
            yield found.ref, ("metadata", "name"), f"{reason}; to share it, set sharedTrustDomain in the chart"
        elif overlap := next((found.networks - kept[found.ref]).members(), None):
            entries = Field(document)["spec"]["networks"].items()
            entry = next(entry for entry in entries if overlap in AddressSet.of(read_networks([entry])))
            yield found.ref, entry.path, f"{reason}; write networks that hold none of them"
        else:
            yield found.ref, ("metadata", "name"), f"{reason}; write {cluster.trust_domain}, or give --trust-domain"
