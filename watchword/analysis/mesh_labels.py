"""Which pods Istio will take, going by the labels that its default installation looks at.

The agents know an ambient pod by the annotation that istio-cni gives it once it runs. A pod that does not run yet has
none, so the offline commands foresee it. They set it on the Pod object and leave the document as it was written, since
a lab is built from the documents, and runs no ztunnel.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from policy.objects import Namespace, OtherMesh, Pod
from policy.selectors import Labels
from watchword.sources.files import Manifest

DATAPLANE_LABEL = "istio.io/dataplane-mode"
_INJECT_LABEL, _REVISION_LABEL, _NAMESPACE_INJECT_LABEL = "sidecar.istio.io/inject", "istio.io/rev", "istio-injection"
_GATEWAY_LABEL = "gateway.networking.k8s.io/gateway-name"  # of the gateways and waypoints that istiod deploys


def sidecar_label(pod: Labels, namespace: Labels) -> str | None:
    """The label, of a pod or of its Namespace, for which Istio gives the pod a sidecar. None if it gets none."""
    if pod.get(_INJECT_LABEL) == "false":
        return None
    if _NAMESPACE_INJECT_LABEL in namespace:
        return _NAMESPACE_INJECT_LABEL if namespace[_NAMESPACE_INJECT_LABEL] == "enabled" else None
    if _REVISION_LABEL in namespace or _REVISION_LABEL in pod:
        return _REVISION_LABEL
    return _INJECT_LABEL if pod.get(_INJECT_LABEL) == "true" else None


def gets_ztunnel(pod: Pod, namespace: Labels) -> bool:
    """Whether istio-cni takes a pod into the ambient mesh, given the labels of its Namespace."""
    own = pod.labels.get(DATAPLANE_LABEL)
    wanted = own == "ambient" or (own != "none" and namespace.get(DATAPLANE_LABEL) == "ambient")
    return wanted and not (pod.host_network or sidecar_label(pod.labels, namespace))


def has_no_istio_proxy(pod: Pod, namespace: Labels) -> bool:
    """Whether a pod has opted out of ztunnel, and has no Envoy that could speak HBONE in its place."""
    has_envoy = _GATEWAY_LABEL in pod.labels or sidecar_label(pod.labels, namespace) is not None
    return pod.labels.get(DATAPLANE_LABEL) == "none" and not (pod.istio_redirected or has_envoy)


def foresee_annotations(placed: Sequence[Manifest], given: Iterable[Manifest]) -> list[Manifest]:
    """Mark the pods that Istio will annotate once they run. One that is `given` with an address runs already."""
    running = {pod.ref: pod for pod, _ in given if isinstance(pod, Pod) and pod.addresses}
    labels = _namespace_labels(placed)

    def is_annotated(pod: Pod) -> bool:
        if pod.ref in running:  # `follow_relabelling` may have marked it, which placing it from its document undoes
            return running[pod.ref].istio_redirected
        return pod.istio_redirected or gets_ztunnel(pod, labels[pod.ref.namespace])

    return _marked(placed, is_annotated)


def follow_relabelling(manifests: Sequence[Manifest], before: Iterable[Manifest]) -> list[Manifest]:
    """Mark the pods again in each Namespace that has gained or lost the ambient label. Istio needs no restart."""
    relabelled = ambient_namespaces(manifests) ^ ambient_namespaces(before)
    labels = _namespace_labels(manifests)

    def is_annotated(pod: Pod) -> bool:
        namespace = pod.ref.namespace
        return gets_ztunnel(pod, labels[namespace]) if namespace in relabelled else pod.istio_redirected

    return _marked(manifests, is_annotated)


def ambient_namespaces(manifests: Iterable[Manifest]) -> set[str]:
    namespaces = (found for found, _ in manifests if isinstance(found, Namespace))
    return {namespace.ref.name for namespace in namespaces if namespace.other_mesh is OtherMesh.ISTIO_AMBIENT}


def _namespace_labels(manifests: Iterable[Manifest]) -> dict[str, Labels]:
    return defaultdict(dict, {found.ref.name: found.labels for found, _ in manifests if isinstance(found, Namespace)})


def _marked(manifests: Iterable[Manifest], is_annotated: Callable[[Pod], bool]) -> list[Manifest]:
    return [
        Manifest(replace(found, istio_redirected=is_annotated(found)) if isinstance(found, Pod) else found, document)
        for found, document in manifests
    ]
