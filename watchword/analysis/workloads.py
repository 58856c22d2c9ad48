"""Groups pods into workloads, and makes stand-in pods for a controller that has none.

A repository's manifests usually have Deployments and no Pods, but policy applies to pods. A stand-in is a pod made from
the controller's template, with the labels that Kubernetes would add.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from policy.objects import Pod, Ref
from policy.readers.controllers import CONTROLLER_KINDS, Controller, pod_templates, read_owner
from policy.readers.core import AMBIENT_ANNOTATION
from policy.readers.field import Field
from policy.workload_names import KNATIVE_LABEL, KNATIVE_SERVICE, lasting_owner, short_kind
from watchword.sources.files import Manifest

_TEMPLATE_HASH, _ROLLOUT_HASH = "pod-template-hash", "rollouts-pod-template-hash"
_MADE_UP = "stand-in"  # goes where Kubernetes would put a hash or a random suffix
# Two stand-ins are enough to show how replicas reach each other. A StatefulSet gets more, because each of its pods has
# labels of its own that a policy may select.
_MAX_REPLICAS, _MAX_STATEFUL_REPLICAS = 2, 16
_MAX_STEM_LENGTH = 200  # of a stand-in's name, which leaves room for a suffix within Kubernetes' 253 characters
# Labels that start like this differ from one replica, run or release to the next.
_UNSTABLE_LABELS = (
    *(_TEMPLATE_HASH, "controller-revision-hash", "pod-template-generation", "controller-uid", "job-name"),
    *("statefulset.kubernetes.io/", "apps.kubernetes.io/", "batch.kubernetes.io/", "topology.kubernetes.io/"),
    *("app.kubernetes.io/version", "helm.sh/chart"),
    *(_ROLLOUT_HASH, "serving.knative.dev/revision", "serving.knative.dev/configurationGeneration"),
)
# The kinds that last for one release or run, each with the kinds of workload that it can be a part of.
_PARENT_KINDS = {
    "ReplicaSet": ("Deployment", "Rollout"),
    "Job": ("CronJob",),
    "ReplicationController": ("DeploymentConfig",),
}


class Workload(NamedTuple):
    """A controller with its live pods, a pod that has no controller, or a ServiceAccount with its stand-in."""

    ref: Ref
    pods: tuple[Pod, ...]

    @property
    def name(self) -> str:
        """The name that users give on the command line, such as shop/deploy/web."""
        ref = self.ref
        return str(ref) if ref.kind == "Pod" else f"{ref.namespace}/{short_kind(ref.kind)}/{ref.name}"


def workloads_of(manifests: Sequence[Manifest]) -> list[Workload]:
    """Group the live pods by their top-level controller. The result is sorted by name."""
    pods = defaultdict[Ref, list[Pod]](list)
    for pod, owners in _live_pods(manifests, _parents(manifests)):
        pods[owners[-1]].append(pod)
    found = (Workload(ref, tuple(sorted(members, key=lambda pod: pod.ref))) for ref, members in pods.items())
    return sorted(found, key=lambda workload: workload.name)


def stand_ins(manifests: Sequence[Manifest]) -> Iterator[dict[str, Any]]:
    """Pod manifests for each controller that has no live pod and is not a part of another workload."""
    by_ref = {manifest.object.ref: manifest for manifest in manifests}
    taken = set(by_ref)
    for controller, document in _idle_controllers(manifests):
        ref = controller.ref
        source, written = by_ref.get(controller.template_of or ref, (None, {}))
        if not isinstance(source, Controller):
            continue
        for template, field in zip(source.templates, pod_templates(Field(written)), strict=False):
            for index in _indexes(controller, Field(document)["spec"]):
                name = _pod_name(ref, index)
                labels = {**_added_labels(ref, name, index), **template.labels}
                while Ref("Pod", ref.namespace, name) in taken:
                    name += "x"
                taken.add(Ref("Pod", ref.namespace, name))
                owner = {"apiVersion": document["apiVersion"], "kind": document["kind"], "name": ref.name}
                metadata = _metadata(Ref("Pod", ref.namespace, name), owner) | {"labels": labels}
                if template.istio_redirected:
                    metadata["annotations"] = {AMBIENT_ANNOTATION: "enabled"}
                yield {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": field["spec"].value}


def account_stand_in(account: Ref) -> dict[str, Any]:
    """The manifest of a pod that stands for all of a ServiceAccount's. No real pod can have the `_` in its name."""
    pod = Ref("Pod", account.namespace, f"{account.name[:_MAX_STEM_LENGTH]}_{_MADE_UP}")
    metadata = _metadata(pod, {"apiVersion": "v1", "kind": account.kind, "name": account.name})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"serviceAccountName": account.name}}


def is_made_from(pod: Pod, controller: Controller) -> bool:
    """Whether one of the controller's templates would give just this pod, as far as policy can tell."""

    def traits(each: Pod) -> object:
        return stable_labels(each), each.service_account, each.host_network, each.ports

    return traits(pod) in map(traits, controller.templates)


def stable_labels(pod: Pod) -> dict[str, str]:
    """The labels that the pod's replacement will have too, and so those that a policy should select it by."""
    return {key: value for key, value in pod.labels.items() if not key.startswith(_UNSTABLE_LABELS)}


def _parents(manifests: Sequence[Manifest]) -> dict[Ref, Ref]:
    """For each controller, the workload that it is a part of, as a ReplicaSet is of a Deployment, or else itself."""
    parents = {}
    for controller, document in manifests:
        if isinstance(controller, Controller):
            ref, owner = controller.ref, read_owner(controller.ref, document)
            parents[ref] = owner if owner and owner.kind in _PARENT_KINDS.get(ref.kind, ()) else ref
    return parents


def _live_pods(manifests: Sequence[Manifest], parents: dict[Ref, Ref]) -> Iterator[tuple[Pod, tuple[Ref, ...]]]:
    """Each live pod with its owners, from the nearest up to its workload. A pod that has none is its own."""
    for pod, document in manifests:
        if isinstance(pod, Pod) and not pod.finished:
            owner = read_owner(pod.ref, document) or pod.ref
            parent = parents.get(owner)
            if parent is None:  # the owner's manifest is missing, so go by names
                kind, name = lasting_owner(owner.kind, owner.name, pod.labels)
                parent = Ref(kind, owner.namespace, name)
            if parent.kind == "Deployment" and KNATIVE_LABEL in pod.labels:
                yield pod, (owner, parent, Ref(KNATIVE_SERVICE, owner.namespace, pod.labels[KNATIVE_LABEL]))
            else:
                yield pod, (owner, parent)


def _idle_controllers(manifests: Sequence[Manifest]) -> Iterator[tuple[Controller, dict[str, Any]]]:
    """The controllers that need stand-ins.

    A part of a workload gets none, unless the workload's own manifest is missing, as a Rollout's is when a cluster is
    read. Then its newest part has the template.
    """
    parents = _parents(manifests)
    running = {owner for _, owners in _live_pods(manifests, parents) for owner in owners}
    newest_parts: dict[Ref, tuple[Controller, dict[str, Any]]] = {}
    for controller, document in manifests:
        if not isinstance(controller, Controller) or (parent := parents[controller.ref]) in running:
            continue
        if parent == controller.ref:
            # Knative copies a Service's template into an object of its own, and other operators do likewise.
            if parent.kind in CONTROLLER_KINDS or read_owner(parent, document) not in parents:
                yield controller, document
        elif parent not in parents and (
            parent not in newest_parts or _created(document) > _created(newest_parts[parent][1])
        ):
            newest_parts[parent] = controller, document
    yield from newest_parts.values()


def _created(document: dict[str, Any]) -> str:
    return Field(document)["metadata"]["creationTimestamp"].text()


def _metadata(pod: Ref, owner: dict[str, Any]) -> dict[str, Any]:
    return {"name": pod.name, "namespace": pod.namespace, "ownerReferences": [owner | {"controller": True}]}


def _indexes(controller: Controller, spec: Field) -> range:
    """The numbers of the stand-ins to make. A controller that is scaled to zero still gets one."""
    replicas = max(controller.replicas, 1)
    if controller.ref.kind == "StatefulSet":
        first = spec["ordinals"]["start"].integer(0, 2**31)
        return range(first, first + min(replicas, _MAX_STATEFUL_REPLICAS))
    return range(_MAX_REPLICAS if controller.ref.kind == "DaemonSet" else min(replicas, _MAX_REPLICAS))


def _pod_name(controller: Ref, index: int) -> str:
    stem = controller.name[:_MAX_STEM_LENGTH]
    return f"{stem}-{index}" if controller.kind == "StatefulSet" else f"{stem}-{_MADE_UP}-{index}"


def _added_labels(controller: Ref, pod_name: str, index: int) -> dict[str, str]:
    """The labels that a pod of this controller gets, besides those of the template."""
    match controller.kind:
        case "Deployment":
            return {_TEMPLATE_HASH: _MADE_UP}
        case "Rollout":
            return {_ROLLOUT_HASH: _MADE_UP}
        case "DeploymentConfig":
            return {"deploymentconfig": controller.name, "deployment": f"{controller.name}-1"}
        case kind if kind == KNATIVE_SERVICE:
            names = dict.fromkeys((KNATIVE_LABEL, "serving.knative.dev/configuration"), controller.name)
            revision = dict.fromkeys(("app", "serving.knative.dev/revision"), f"{controller.name}-00001")
            return {_TEMPLATE_HASH: _MADE_UP, **names, **revision}
        case "StatefulSet":
            return {
                "controller-revision-hash": _MADE_UP,
                "statefulset.kubernetes.io/pod-name": pod_name,
                "apps.kubernetes.io/pod-index": str(index),
            }
        case "DaemonSet":
            return {"controller-revision-hash": _MADE_UP, "pod-template-generation": "1"}
        case "Job" | "CronJob":
            job = controller.name if controller.kind == "Job" else f"{controller.name}-{_MADE_UP}"
            labels = {"job-name": job, "controller-uid": _MADE_UP}
            return labels | {f"batch.kubernetes.io/{key}": value for key, value in labels.items()}
    return {}
