"""A cluster at one moment, for the commands that reason about policy."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from policy.cluster import Cluster
from policy.objects import Pod, Ref
from watchword.placement import place
from watchword.sources.files import Manifest, objects_of


class Workload(NamedTuple):
    """A controller with its live pods, or a pod that has no controller."""

    ref: Ref
    pods: tuple[Pod, ...]

    @property
    def name(self) -> str:
        """As users write it for an end of a connection."""
        return str(self.ref)


class Snapshot:
    def __init__(self, manifests: Sequence[Manifest], trust_domain: str) -> None:
        self.manifests = place(manifests)
        self.cluster = Cluster(objects_of(self.manifests), trust_domain)

    @cached_property
    def workloads(self) -> list[Workload]:
        """In the order of their names. Each has at least one pod, with an address."""
        return sorted(Workload(pod.ref, (pod,)) for pod in self.cluster.every(Pod) if not pod.finished)

    def with_applied(self, manifests: Iterable[Manifest]) -> "Snapshot":
        """As after `kubectl apply`."""
        by_ref = {each.object.ref: each for each in (*self.manifests, *manifests)}
        return Snapshot(list(by_ref.values()), self.cluster.trust_domain)
