"""Finds what is easily got wrong beside another mesh: whose roots count, which mesh has a pod, and the HBONE port."""

from collections.abc import Iterator

from policy.federation import HBONE_PORT
from policy.flow import Endpoint
from policy.objects import MESH_LABEL, Mesh, Namespace, OtherMesh, Ref
from policy.readers.controllers import template_for
from policy.readers.field import Field
from watchword.analysis.lint.context import LintContext, LintWarning
from watchword.analysis.lint.served_ports import ServedPorts, container_ports
from watchword.analysis.mesh_labels import DATAPLANE_LABEL, gets_ztunnel, has_no_istio_proxy, sidecar_label

_LINKERD_ANNOTATION = "linkerd.io/inject"


def shared_trust_domain(survey: LintContext) -> Iterator[LintWarning]:
    """Warn of a TrustDomain with the local name in files. In a cluster, the chart has allowed it or it is an error."""
    name = survey.cluster.trust_domain
    ref = Ref("TrustDomain", "", name)
    if ref in survey.documents and not survey.whole:
        yield LintWarning(
            ref,
            ("metadata", "name"),
            f"is the local trust domain's, so its roots can vouch for local identities, and a cluster accepts it only"
            f" with sharedTrustDomain: true in the chart; if this cluster's domain is not {name}, give --trust-domain",
        )


def namespaces_of_other_meshes(survey: LintContext) -> Iterator[LintWarning]:
    for namespace in survey.cluster.every(Namespace):
        if namespace.other_mesh and namespace.mesh is not Mesh.DISABLED:
            yield LintWarning(
                namespace.ref,
                ("metadata", "labels", MESH_LABEL),
                f"enrols no pod, since this Namespace gives them to {namespace.other_mesh}; policy still applies, and"
                f" to enrol them, remove {_giving_away(namespace)}",
            )


def pods_of_two_meshes(survey: LintContext) -> Iterator[LintWarning]:
    """Warn of an enrolled pod that asks for another mesh's proxy, and of an ambient one that refuses Istio's."""
    for ref, template, end in _templates(survey):
        assert end.pod is not None
        labels, annotation = template["metadata"]["labels"], template["metadata"]["annotations"][_LINKERD_ANNOTATION]
        if end.enrolled:
            sidecar = sidecar_label(end.pod.labels, end.namespace_labels)
            asked = [(labels[sidecar], OtherMesh.ISTIO_SIDECARS)] if sidecar else []
            if gets_ztunnel(end.pod, end.namespace_labels):
                asked.append((labels[DATAPLANE_LABEL], OtherMesh.ISTIO_AMBIENT))
            if annotation.value in ("enabled", "ingress"):
                asked.append((annotation, OtherMesh.LINKERD))
            for field, mesh in asked:
                message = f"asks for {mesh}, but the pod stays enrolled, and so gets two proxies"
                yield LintWarning(ref, field.path, f"{message}; remove this, or give the whole Namespace to that mesh")
        elif end.ambient and has_no_istio_proxy(end.pod, end.namespace_labels):
            yield LintWarning(
                ref,
                labels[DATAPLANE_LABEL].path,
                f"leaves the pod with no ztunnel, but with {MESH_LABEL} in an ambient Namespace it needs HBONE, so its"
                " TCP with enrolled and ambient pods is dropped; remove this, or move the pod",
            )


def servers_on_hbone_port(survey: LintContext) -> Iterator[LintWarning]:
    if survey.cluster.federation.ambient is None:
        return
    served = ServedPorts(survey)
    why = "but while a TrustDomain covers ambient pods, the proxy keeps that port for HBONE; use another"
    for ref, template, end in _templates(survey):
        if not end.enrolled:
            continue
        declared = [field for field in container_ports(template["spec"]) if field.value == HBONE_PORT]
        if declared:
            yield LintWarning(ref, declared[0].path, f"is {HBONE_PORT} in an enrolled pod, {why}")
        elif service := served.by_service(end).get(HBONE_PORT):
            message = f"leads to port {HBONE_PORT} of the enrolled {ref.kind} {ref}, {why}"
            yield LintWarning(service, ("spec", "ports"), message)


def _giving_away(namespace: Namespace) -> str:
    if namespace.other_mesh is OtherMesh.LINKERD:
        return f"the annotation {_LINKERD_ANNOTATION}"
    is_ambient = namespace.other_mesh is OtherMesh.ISTIO_AMBIENT
    return f"the label {DATAPLANE_LABEL if is_ambient else sidecar_label({}, namespace.labels)}"


def _templates(context: LintContext) -> Iterator[tuple[Ref, Field, Endpoint]]:
    """For each workload, the object that describes its pods, the pod or template in that, and one of the pods."""
    for workload in context.snapshot.workloads:
        end = context.cluster.endpoint(workload.pods[0].addresses[0])
        ref = workload.ref if workload.ref in context.documents else workload.pods[0].ref
        if end.pod == workload.pods[0] and ref in context.documents:
            document = Field(context.documents[ref])
            yield ref, document if ref.kind == "Pod" else template_for(workload.pods[0], document), end
