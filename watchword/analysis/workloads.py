"""Groups pods into workloads, and makes stand-in pods for a controller that has none.

A repository's manifests usually have Deployments and no Pods, but policy applies to pods. A stand-in is a pod made from
the controller's template, with the labels that Kubernetes would add.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from policy.objects import Pod, Ref
from policy.readers.controllers import CONTROLLER_KINDS, Controller, read_owner, spec_of
from policy.readers.core import AMBIENT_ANNOTATION
from policy.readers.field import Field
from watchword.sources.files import Manifest

_TEMPLATE_HASH = "pod-template-hash"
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
)


class Workload(NamedTuple):
    """A controller with its live pods, or a pod that has no controller."""

    ref: Ref
    pods: tuple[Pod, ...]

    @property
    def name(self) -> str:
        """The name that users give on the command line, such as shop/deploy/web."""
        kind = CONTROLLER_KINDS.get(self.ref.kind)
        if kind:
            return f"{self.ref.namespace}/{kind.short_name}/{self.ref.name}"
        return str(self.ref)


def workloads_of(manifests: Sequence[Manifest]) -> list[Workload]:
    """Group the live pods by their top-level controller. The result is sorted by name."""
    owners = {
        controller.ref: read_owner(controller.ref, document)
        for controller, document in manifests
        if isinstance(controller, Controller)
    }
    pods = defaultdict[Ref, list[Pod]](list)
    for pod, document in manifests:
        if isinstance(pod, Pod) and not pod.finished:
            owner = read_owner(pod.ref, document) or pod.ref
            # Go up one more level where there is one: from a ReplicaSet to its Deployment, or a Job to its CronJob.
            pods[owners.get(owner, _deployment_of(owner, pod)) or owner].append(pod)
    found = (Workload(ref, tuple(sorted(members, key=lambda pod: pod.ref))) for ref, members in pods.items())
    return sorted(found, key=lambda workload: workload.name)


def stand_ins(manifests: Sequence[Manifest]) -> Iterator[dict[str, Any]]:
    """Pod manifests for each controller that has no live pod and is not owned by another controller."""
    running = {workload.ref for workload in workloads_of(manifests)}
    taken = {manifest.object.ref for manifest in manifests}
    for controller, document in manifests:
        if isinstance(controller, Controller) and not (
            controller.ref in running or read_owner(controller.ref, document)
        ):
            ref, spec = controller.ref, spec_of(Field(document))
            for index in _indexes(controller, spec):
                name = _pod_name(ref, index)
                labels = {**_added_labels(ref, name, index), **controller.template.labels}
                while Ref("Pod", ref.namespace, name) in taken:
                    name += "x"
                taken.add(Ref("Pod", ref.namespace, name))
                owner = {"apiVersion": document["apiVersion"], "kind": ref.kind, "name": ref.name, "controller": True}
                metadata = {"name": name, "namespace": ref.namespace, "labels": labels, "ownerReferences": [owner]}
                if controller.template.istio_redirected:
                    metadata["annotations"] = {AMBIENT_ANNOTATION: "enabled"}
                yield {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec["template"]["spec"].value}


def stable_labels(pod: Pod) -> dict[str, str]:
    """The labels that the pod's replacement will have too, and so those that a policy should select it by."""
    return {key: value for key, value in pod.labels.items() if not key.startswith(_UNSTABLE_LABELS)}


def _deployment_of(owner: Ref, pod: Pod) -> Ref | None:
    """The Deployment that owns a ReplicaSet, worked out from names when the ReplicaSet's manifest is missing.

    A Deployment names each ReplicaSet after itself, plus a hash that the pods carry as a label.
    """
    suffix = f"-{pod.labels.get(_TEMPLATE_HASH)}"
    if owner.kind == "ReplicaSet" and owner.name.endswith(suffix):
        return Ref("Deployment", owner.namespace, owner.name.removesuffix(suffix))
    return None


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
    """The labels that Kubernetes adds to the template's, for a pod of this controller."""
    match controller.kind:
        case "Deployment":
            return {_TEMPLATE_HASH: _MADE_UP}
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
