"""Which namespaces a mesh's cluster-wide settings reach."""

from collections.abc import Callable, Iterable

from policy.objects import Mesh, Namespace
from policy.selectors import Labels
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.model import PodTest, Truth
from watchword.wording import some_of


def mesh_members(
    inventory: Inventory, mesh: str, is_marked: Callable[[Labels, Labels], bool], with_policies: Iterable[str]
) -> tuple[PodTest, list[str]]:
    """A test for the pods in a mesh, and a remark on the namespaces that are not in it.

    A mesh enforces nothing on pods that have no proxy, such as those in kube-system. But to leave out a namespace by
    mistake would fail open. So one is left out only if other Namespaces have the mesh's marks, and it has neither
    those, nor a marked pod, nor a policy of the mesh's, nor Watchword's label, which it gets when it leaves the mesh.
    `is_marked` is given an object's labels and annotations.
    """
    namespaces = [found for found in inventory.objects.values() if isinstance(found, Namespace)]
    marked = {ns.ref.name for ns in namespaces if is_marked(ns.labels, inventory.metadata(ns.ref, "annotations"))}
    inside = {*marked, *with_policies}
    inside.update(pod.namespace or "" for pod in inventory.pods if is_marked(pod.labels or {}, pod.annotations))
    outside = {ns.ref.name for ns in namespaces if marked and ns.mesh is Mesh.DISABLED} - inside
    remark = f"{mesh}'s cluster-wide policy is not applied to the namespaces outside its mesh: "
    return lambda pod: Truth.of(pod.namespace not in outside), [f"{remark}{some_of(sorted(outside))}."] * bool(outside)
