"""Naming the workload that a pod belongs to, from the pod's own metadata.

An agent knows every pod but no controller. So what owns a pod's owner is worked out from the names and labels that the
controllers give. A name that differs for every run ends in `*` in place of its random part, so that runs share one.

A tenant can write any owner and any label. The result only groups pods within their own namespace, and decides nothing.
"""

import functools
import re
from sys import intern

from policy.selectors import Labels

KNATIVE_SERVICE = "KnativeService"  # stands for Knative's kind Service, which is not Kubernetes'
# kubectl's abbreviations. Any other kind is written in lower case.
_SHORT_KINDS = {
    "Deployment": "deploy",
    "ReplicaSet": "rs",
    "StatefulSet": "sts",
    "DaemonSet": "ds",
    "ReplicationController": "rc",
    "DeploymentConfig": "dc",
    KNATIVE_SERVICE: "ksvc",
    "ServiceAccount": "sa",
}
# These name each ReplicaSet after themselves, plus a hash that its pods carry in this label.
_HASH_LABELS = {"Rollout": "rollouts-pod-template-hash", "Deployment": "pod-template-hash"}
KNATIVE_LABEL = "serving.knative.dev/service"
_OPENSHIFT_LABEL = "deploymentconfig"
_LASTING_KINDS = (*_SHORT_KINDS, "Rollout", "CronJob")  # their names are chosen, however random they may look

# A CronJob ends a Job's name with the minute since 1970. These are the years 2019 to 2084, and no date like 20260131.
_SCHEDULED_JOB = re.compile(r"(.+)-(?:2[6-9]|[3-5][0-9])[0-9]{6}")
_GENERATED = re.compile(r"(.+-)[bcdfghjklmnpqrstvwxz2456789]{5}")  # as the API server completes a `generateName`
_OWNER = re.compile(r"[A-Za-z][A-Za-z0-9]{0,62}/[a-z0-9][a-z0-9.-]{0,252}")


def short_kind(kind: str) -> str:
    """A kind as it is written in a workload's name, such as `deploy`."""
    return _SHORT_KINDS.get(kind) or kind.lower()


def workload_name(pod_name: str, generate_name: str, labels: Labels, owner_kind: str, owner_name: str) -> str:
    """The name of a pod's workload within its namespace: `deploy/web`, or a lone pod's own name.

    The owner is the pod's controller, and is empty if it has none.
    """
    if owned := _of_owner(*lasting_owner(owner_kind, owner_name, labels)):
        return owned
    return intern(f"{generate_name}*") if generate_name and pod_name.startswith(generate_name) else pod_name


def lasting_owner(kind: str, name: str, labels: Labels) -> tuple[str, str]:
    """For a pod with these labels whose owner lasts for one release, that owner's owner. Any other stays as it is."""
    if kind == "ReplicaSet":
        if KNATIVE_LABEL in labels:  # each revision has a Deployment of its own
            return KNATIVE_SERVICE, labels[KNATIVE_LABEL]
        for parent, label in _HASH_LABELS.items():
            if label in labels and name.endswith(suffix := f"-{labels[label]}"):
                return parent, name.removesuffix(suffix)
    if kind == "ReplicationController" and name.rpartition("-")[0] == labels.get(_OPENSHIFT_LABEL):
        return "DeploymentConfig", labels[_OPENSHIFT_LABEL]
    return kind, name


@functools.lru_cache(maxsize=256)  # the API server lists by name, so replicas come together
def _of_owner(kind: str, name: str) -> str | None:
    """None if the owner is no workload, as a static pod's Node is not. The API server does not check its spelling."""
    if kind in ("Node", "Pod") or not _OWNER.fullmatch(f"{kind}/{name}"):
        return None
    if kind == "Job" and (scheduled := _SCHEDULED_JOB.fullmatch(name)):
        kind, name = "CronJob", scheduled[1]
    if kind not in _LASTING_KINDS and (generated := _GENERATED.fullmatch(name)):
        name = f"{generated[1]}*"
    return intern(f"{short_kind(kind)}/{name}")
