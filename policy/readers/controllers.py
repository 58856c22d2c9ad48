"""Reads Deployments, and any other object that has a pod template.

They have no part in the decision. The commands that work on manifests use them to stand for pods that do not exist yet.

Kubernetes' own kinds are read strictly. Another project's kind is searched for templates, and since its schema is
unknown, a template that cannot be read gives only a warning.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from policy.objects import Pod, Ref
from policy.readers.core import read_pod
from policy.readers.field import Field, Problem, closest, quote
from policy.readers.values import is_usable_name, read_name
from policy.workload_names import KNATIVE_SERVICE

_GROUPS = ("apps", "batch", "extensions")
# These projects' objects hold patterns for pods, or other objects, and make no pods themselves.
_GROUPS_WITH_NO_PODS = ("kyverno.io", "gatekeeper.sh", "apiextensions.crossplane.io", "fluxcd.io", "watchword.dev")
_TYPO_SIMILARITY = 0.85  # how similar a kind must be to a known one, to count as a typing mistake
_MAX_REPLICAS = 2**31 - 1


class ControllerKind(NamedTuple):
    """What kubectl calls a kind of controller, and where the kind keeps its pod template and its number of pods."""

    short_name: str
    spec_path: tuple[str, ...] = ("spec",)  # to the mapping that holds the pod template
    replicas_key: str = "replicas"


CONTROLLER_KINDS = {
    "Deployment": ControllerKind("deploy"),
    "ReplicaSet": ControllerKind("rs"),
    "StatefulSet": ControllerKind("sts"),
    "DaemonSet": ControllerKind("ds"),
    "Job": ControllerKind("job", replicas_key="parallelism"),
    "CronJob": ControllerKind("cronjob", ("spec", "jobTemplate", "spec"), "parallelism"),
    "ReplicationController": ControllerKind("rc"),
}


class Controller(Struct, frozen=True):
    """A workload that makes `replicas` pods like `template`."""

    ref: Ref
    template: Pod
    replicas: int
    other_templates: tuple[Pod, ...] = ()  # an operator's object may have several, as for a leader and its workers
    # The controller whose template this one uses, as with a Rollout's `workloadRef`. `template` is then blank.
    template_of: Ref | None = None

    @property
    def templates(self) -> tuple[Pod, ...]:
        return self.template, *self.other_templates


def is_controller(value: object) -> bool:
    """Whether a document is a controller, or would be but for a typing mistake in its kind."""
    document = Field(value)
    return _is_built_in(document) or bool(pod_templates(document)) or _workload_ref(document).present


def read_controller(value: object, default_namespace: str) -> tuple[Controller | None, list[Problem]]:
    """Read a document for which `is_controller` holds. Gives None after an error, or for a patch with no template."""
    document = Field(value)
    kind = document["kind"].text()
    if not _is_built_in(document):
        return _read_custom(document, default_namespace)
    if kind not in CONTROLLER_KINDS:
        document["kind"].error(f"is {quote(kind)}; write {_kind_meant(kind)}")
        return None, document.problems
    spec = spec_of(document)
    template = spec["template"].mapping()
    if not template.present:
        if not document.failed:
            template.warn(f"is missing, so this {kind} is skipped")
        return None, document.problems

    ref = _read_ref(kind, document, default_namespace)
    controller = Controller(ref, _read_template(ref, template), _read_count(spec[CONTROLLER_KINDS[kind].replicas_key]))
    return None if document.failed else controller, document.problems


def spec_of(controller: Field) -> Field:
    """The mapping that holds the pod template of one of Kubernetes' own controllers."""
    field = controller
    for key in CONTROLLER_KINDS[controller["kind"].text()].spec_path:
        field = field[key].mapping()
    return field


def pod_templates(controller: Field) -> list[Field]:
    """The pod templates in a document, in the order of `Controller.templates`."""
    if _is_built_in(controller):
        return [spec_of(controller)["template"]]
    match controller.value:
        case {"apiVersion": "v1", "kind": "PodTemplate"}:
            return list(_templates_in(controller["template"]))
        case {"apiVersion": str(version), "kind": str(kind)} if is_usable_name(kind):
            group = version.rpartition("/")[0]
            # The other groups with no dot, and those of networking.k8s.io, are Kubernetes' own.
            if "." in group and not group.endswith(("networking.k8s.io", *_GROUPS_WITH_NO_PODS)):
                return list(_templates_in(controller["spec"]))
    return []


def template_for(pod: Pod, controller: Field) -> Field:
    """The template in a controller's document from which a pod was most likely made. It is absent if there is none."""

    def shared_labels(template: Field) -> int:
        labels = template["metadata"]["labels"].entries()
        return sum(1 if pod.labels.get(key) == label.value else -1 for key, label in labels.items())

    return max(pod_templates(controller), key=shared_labels, default=controller["spec"]["template"])


def read_owner(ref: Ref, value: object) -> Ref | None:
    """The controller that made an object. A static pod's Node is none, and neither is a pod that starts others."""
    for owner in Field(value)["metadata"]["ownerReferences"].items():
        kind, name, version = (owner[key].text() for key in ("kind", "name", "apiVersion"))
        is_named = is_usable_name(kind) and is_usable_name(name)
        kind = _own_kind(version, kind)
        if is_named and kind not in ("Node", "Pod") and owner["controller"].value is not False:
            return Ref(kind, ref.namespace, name)
    return None


def _is_built_in(document: Field) -> bool:
    match document.value:
        case {"apiVersion": "v1", "kind": str(kind), "spec": _}:
            return _kind_meant(kind) == "ReplicationController"
        case {"apiVersion": str(version), "kind": str(kind), "spec": _}:
            return version.partition("/")[0] in _GROUPS and _kind_meant(kind) is not None
    return False


def _read_custom(document: Field, default_namespace: str) -> tuple[Controller | None, list[Problem]]:
    kind = document["kind"].text()
    ref = _read_ref(_own_kind(document["apiVersion"].text(), kind), document, default_namespace)
    templates = [_read_template(ref, template) for template in pod_templates(document)]
    replicas = _read_count(document["spec"]["replicas"])
    if templates:
        controller = Controller(ref, templates[0], replicas, tuple(templates[1:]))
    else:
        target = _workload_ref(document).mapping()
        name = read_name(target["name"].required("a Deployment's name"))
        source = Ref(target["kind"].text("Deployment"), ref.namespace, name)
        controller = Controller(ref, read_pod(ref, Field({})), replicas, template_of=source)
    if not document.failed:
        return controller, document.problems
    errors = (problem for problem in document.problems if not problem.warning)
    return None, [replace(error, message=f"{error.message}. This {kind} is skipped", warning=True) for error in errors]


def _templates_in(field: Field) -> Iterator[Field]:
    """Every mapping at or below `field` that has containers, under a key such as `template` or `podTemplate`."""
    match field.value:
        case {"spec": {"containers": list()}} if "template" in str(field.path[-1]).lower():
            yield field
        case dict(entries):
            for key, value in entries.items():
                if isinstance(value, dict | list):
                    yield from _templates_in(field[key])
        case list(items):
            for index, value in enumerate(items):
                yield from _templates_in(Field(value, (*field.path, index), field))


def _workload_ref(document: Field) -> Field:
    """The field in which an Argo Rollout names the Deployment that has its template. It is absent for other kinds."""
    is_rollout = document["kind"].value == "Rollout" and str(document["apiVersion"].value).startswith("argoproj.io/")
    return document["spec"]["workloadRef"] if is_rollout else Field(None)


def _own_kind(api_version: str, kind: str) -> str:
    """The kind in a controller's Ref. A Service of another group must not be taken for one of Kubernetes'."""
    group = api_version.rpartition("/")[0]
    if kind == "Service" and group == "serving.knative.dev":
        return KNATIVE_SERVICE
    return f"{kind}.{group}" if kind in ("Service", "ServiceAccount", "Pod", "Node") and "." in group else kind


@functools.lru_cache(maxsize=256)  # the same few kinds come on object after object
def _kind_meant(written: str) -> str | None:
    return written if written in CONTROLLER_KINDS else closest(written, CONTROLLER_KINDS, _TYPO_SIMILARITY)


def _read_ref(kind: str, document: Field, default_namespace: str) -> Ref:
    metadata = document["metadata"].required("metadata with a name").mapping()
    namespace = read_name(metadata["namespace"]) if metadata["namespace"].value else default_namespace
    return Ref(kind, namespace, _read_own_name(metadata))


def _read_own_name(metadata: Field) -> str:
    prefix = metadata["generateName"]
    if prefix.present and not metadata["name"].present:  # Jobs that are deployment hooks often have only this
        prefix.value = prefix.text().rstrip("-")
        return read_name(prefix)
    return read_name(metadata["name"].required("the object's name"))


def _read_template(ref: Ref, template: Field) -> Pod:
    template["metadata"].mapping()
    return read_pod(ref, template)


def _read_count(replicas: Field) -> int:
    return replicas.leniently().integer(0, _MAX_REPLICAS) if replicas.present else 1
