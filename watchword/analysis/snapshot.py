"""A cluster at one moment, for the commands that reason about policy."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from policy.cluster import Cluster
from policy.objects import Ref
from policy.readers.controllers import Controller
from watchword.analysis.entry_nodes import exposed_services
from watchword.analysis.mesh_labels import follow_relabelling, foresee_annotations
from watchword.analysis.placement import place
from watchword.analysis.workloads import Workload, workloads_of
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

    def with_applied(self, manifests: Iterable[Manifest]) -> "Snapshot":
        """The snapshot as it would be after `kubectl apply` of these manifests, and the rollouts that follow."""
        by_ref = {manifest.object.ref: manifest for manifest in self.given}
        pods_of = dict(workloads_of(self.given))
        for manifest in manifests:
            new, old = manifest.object, by_ref.get(manifest.object.ref)
            if old and isinstance(new, Controller) and isinstance(old.object, Controller):  # noqa: SIM102
                if new.template != old.object.template:  # its pods go, and `place` makes stand-ins from the template
                    for pod in pods_of.pop(new.ref, ()):
                        del by_ref[pod.ref]
            by_ref[new.ref] = manifest
        applied = follow_relabelling(list(by_ref.values()), self.given)
        return Snapshot(applied, self.installation, self.manifests, self.left_out)
