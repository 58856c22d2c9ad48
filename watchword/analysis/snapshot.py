"""A cluster at one moment, for the commands that reason about policy."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Self

from policy.cluster import Cluster
from policy.objects import EndpointSlice, Pod, Ref
from policy.readers.controllers import Controller
from policy.readers.endpoints import is_mirrored
from watchword.analysis.entry_nodes import exposed_services
from watchword.analysis.mesh_labels import follow_relabelling, foresee_annotations
from watchword.analysis.placement import place
from watchword.analysis.workloads import Workload, is_made_from, workloads_of
from watchword.sources.files import FileFinding, Manifest, objects_of
from watchword.sources.installation import Installation


class Snapshot:
    """A set of manifests, completed with whatever a real cluster would add, and the Cluster that they describe.

    `given` holds the manifests as they were passed in. `manifests` holds them after `place` has made up the missing
    pods, nodes and addresses, and with the pods marked that Istio will take into its ambient mesh.

    `left_out` has a warning for each thing that was not read and could change an answer, such as a kind that may not be
    listed. Whoever reads the manifests prints those warnings. A command must not call its answer complete if there are
    any.
    """

    def __init__(
        self,
        manifests: Sequence[Manifest],
        installation: Installation,
        previous: Sequence[Manifest] = (),
        left_out: Sequence[FileFinding] = (),
    ) -> None:
        """`previous` is an earlier snapshot's `manifests`. What was made up for that one stays the same here."""
        self.installation = installation
        self.given = manifests
        self.left_out = left_out
        self.manifests = foresee_annotations(place(manifests, previous), manifests)
        self.cluster = self.new_cluster()

    def new_cluster(self) -> Cluster:
        """A fresh Cluster, which the caller may change without affecting the snapshot."""
        return self.installation.cluster_of(objects_of(self.manifests))

    @cached_property
    def workloads(self) -> list[Workload]:
        """The workloads, sorted by name. Each has at least one pod, and every pod has an address."""
        return workloads_of(self.manifests)

    @cached_property
    def exposed_services(self) -> set[Ref]:
        return exposed_services(self.manifests)

    def with_applied(self, manifests: Iterable[Manifest]) -> Self:
        """The snapshot as it would be after `kubectl apply` of these manifests, and the rollouts that follow."""
        by_ref = {manifest.object.ref: manifest for manifest in self.given}
        pods_of = dict(workloads_of(self.given))
        given = {manifest.object.ref: manifest for manifest in manifests}
        # Applied Endpoints replace the slices that the cluster made from the earlier ones.
        remirrored = set(_mirrored_slices(given.values()).values())
        for ref, service in _mirrored_slices(self.given).items():
            if service in remirrored:
                del by_ref[ref]
        for new, _ in given.values():
            pods = pods_of.get(new.ref, ())
            if isinstance(new, Controller) and _rolls_out(new, by_ref.get(new.ref), pods):
                for pod in pods:  # they go, and `place` makes stand-ins from the template
                    del by_ref[pod.ref]
        by_ref |= given
        return self.rebuilt(follow_relabelling(list(by_ref.values()), self.given), self.manifests)

    def rebuilt(self, manifests: Sequence[Manifest], previous: Sequence[Manifest]) -> Self:
        """A snapshot of the same kind and settings, with other manifests."""
        other = object.__new__(type(self))
        # Whatever the class has a name for is a cached property, which must be worked out again.
        vars(other).update((name, value) for name, value in vars(self).items() if not hasattr(type(self), name))
        Snapshot.__init__(other, manifests, self.installation, previous, self.left_out)
        return other

    def covers(self, namespace: str) -> bool:
        """Whether this namespace's objects could be read, if it has any."""
        return True


def _rolls_out(new: Controller, old: Manifest | None, pods: Iterable[Pod]) -> bool:
    """Whether applying a controller replaces its pods. Other projects' kinds are not listed, so `old` may be None."""
    if old and isinstance(old.object, Controller):
        return (new.templates, new.template_of) != (old.object.templates, old.object.template_of)
    return not all(is_made_from(pod, new) for pod in pods)


def _mirrored_slices(manifests: Iterable[Manifest]) -> dict[Ref, Ref]:
    """The Service of each EndpointSlice that was made from Endpoints."""
    slices = ((found, document) for found, document in manifests if isinstance(found, EndpointSlice))
    return {found.ref: found.service for found, document in slices if is_mirrored(document)}
