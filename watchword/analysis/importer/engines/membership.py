"""Which namespaces a mesh's cluster-wide settings reach, and which pods opt out of the mesh."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from policy.objects import Mesh, Namespace, Ref
from policy.readers.field import FieldPath
from policy.selectors import Labels
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.model import Counterpart, ForeignRule, PodTest, RuleEffect, Truth
from watchword.sources.files import FileFinding
from watchword.wording import some_of

Locate = Callable[[Ref, FieldPath, str], FileFinding]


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


def opted_out(
    inventory: Inventory,
    rules: Sequence[ForeignRule],
    locate: Locate,
    has_no_proxy: Callable[[Labels, Labels], bool],
    skipped_ports: str,
) -> Iterator[FileFinding]:
    """A finding for each workload that a rule of the mesh's treats otherwise than the import does.

    `has_no_proxy` is given a pod's labels and annotations. `skipped_ports` is the annotation that lists the ports that
    its proxy does not see. The import heeds neither, since a pod cannot opt out of Watchword's policies.
    """
    denials = [rule for rule in rules if rule.effect in (RuleEffect.DENY, RuleEffect.ISOLATE)]
    for pod in inventory.pods:
        is_outside = has_no_proxy(pod.labels or {}, pod.annotations)
        if not (pod.source and (is_outside or pod.annotations.get(skipped_ports))):
            continue
        if any(rule.namespace in (None, pod.namespace) and rule.subject(pod) for rule in denials):
            what = "the pod" if is_outside else "some ports"
            yield locate(*pod.source, f"keeps {what} outside the mesh, but the imported policies apply there too")
        if is_outside and any(
            rule.peers(Counterpart(pod, mtls=True)) != rule.peers(Counterpart(pod)) for rule in rules
        ):
            message = "keeps the pod outside the mesh, but once it is enrolled, the imported rules accept its identity"
            yield locate(*pod.source, message)
