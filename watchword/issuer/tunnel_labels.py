"""Keeps Istio's tunnel label on the pods that take HBONE from ambient pods.

istiod tells ztunnel to send HBONE to a pod that has the label `networking.istio.io/tunnel: http`. To any other pod
outside its mesh, ztunnel sends plaintext, which an enrolled pod drops. Labelling pods once they exist needs no webhook
and no restart, and an outage of the issuer cannot stop a pod from being created.

While a TrustDomain covers the ambient pods, these get the label:

- every enrolled pod;
- every pod that has our mesh label and is still in Istio's ambient mesh, so that the label is there before it moves.

A second label, the marker, records that the issuer set the first. Only a marked label is ever removed, and a label
that someone else has set is never changed. The TrustDomain's condition PodsLabelled reports the progress.
"""

from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any, NamedTuple, NoReturn

import structlog
import trio

from policy.events import Object
from policy.index import Index
from policy.objects import Mesh, Namespace, Node, OtherMesh, Pod, Ref, ServiceAccount, TrustDomain, can_run_agent
from policy.readers.document import read_document
from policy.readers.fast_path import read_common_case
from watchword.issuer.conditions import StatusCondition, apply_status, conditions_of, has_conditions, stamp
from watchword.issuer.staleness import Staleness
from watchword.kube import names
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import NAMESPACES, NODES, PODS, SERVICE_ACCOUNTS, TRUST_DOMAINS
from watchword.kube.watch import Watch
from watchword.observability.repeats import RepeatFilter
from watchword.sources.installation import Installation
from watchword.wording import some_of

TUNNEL_LABEL, HBONE = "networking.istio.io/tunnel", "http"
MARKER, MARKED = "watchword.dev/tunnel-label", "set"

# Every agent and istiod hear of each patch, so there are at most 20 a second.
PATCH_INTERVAL = 0.05
_RETRY_INTERVAL = 5.0
_REPORT_INTERVAL = 1.0
_FIELD_MANAGER = "watchword-tunnel-labels"

LabelPatch = dict[str, str | None]  # None removes a label

log = structlog.get_logger()


class _PodFacts(NamedTuple):
    """The little that is kept of each of the cluster's pods."""

    ref: Ref
    uid: str
    version: str
    service_account: str
    node: str
    enrollable: bool  # as far as its own spec goes
    finished: bool
    shuns_ambient: bool  # it has opted out of the ambient mesh, or has a sidecar, so ztunnel does not serve it
    tunnel: str | None  # the value of the tunnel label
    marked: bool


class TunnelLabeller:
    """Watches the pods and what enrols them, and patches each pod whose labels are wrong."""

    def __init__(self, api: Api, installation: Installation, staleness: Staleness | None = None) -> None:
        self._api = api
        self._installation = installation
        self._staleness = staleness or Staleness()
        self._domain: Json | None = None  # the TrustDomain that has the local name
        self._ambient = False  # whether its last readable version covers the ambient pods
        self._pods: dict[Ref, _PodFacts] = {}
        self._pods_in = Index[str, _PodFacts]()  # by namespace
        self._enrolling: dict[Ref, Namespace | ServiceAccount] = {}
        self._agentless_nodes: set[str] = set()
        self._due: dict[Ref, None] = {}  # the pods to patch. The latest goes first, so a new pod passes any backlog
        self._failures: dict[Ref, str] = {}
        self._repeats = RepeatFilter()
        self._wake_up = trio.Event()

    async def run(self) -> None:
        api, own_name = self._api, f"metadata.name={self._installation.trust_domain}"
        watches: list[Watch[Any]] = [
            Watch(api, TRUST_DOMAINS, dict, self._update_domain, selector=own_name),
            Watch(api, NAMESPACES, _read, self._update_enrolment, news_only=True),
            Watch(api, SERVICE_ACCOUNTS, _read, self._update_enrolment, news_only=True),
            Watch(api, NODES, _is_agentless, self._update_nodes, news_only=True),
            Watch(api, PODS, self._read_pod, self._update_pods),
        ]
        with self._staleness.tracking(watches):
            async with trio.open_nursery() as nursery:
                for watch in watches:
                    nursery.start_soon(watch.run)
                for watch in watches:  # a label must not be removed just because a kind has not been listed yet
                    await watch.synced.wait()
                self._reconsider(self._pods)
                nursery.start_soon(self._patch_due_pods)
                nursery.start_soon(self._retry_failures)
                await self._report(lambda: [watch.kind for watch in watches if watch.kind in self._staleness.kinds])

    def _read_pod(self, document: Json) -> _PodFacts | None:
        pod, metadata = _read(document), document["metadata"]
        if not isinstance(pod, Pod):
            return None
        unenrolled_runtime = pod.runtime_class in self._installation.unenrolled_runtime_classes
        has_sidecar = "sidecar.istio.io/status" in metadata.get("annotations", {})
        return _PodFacts(
            pod.ref,
            pod.uid,
            metadata["resourceVersion"],
            pod.service_account,
            pod.node,
            enrollable=not (pod.host_network or pod.static or unenrolled_runtime),
            finished=pod.finished,
            shuns_ambient=has_sidecar or pod.labels.get("istio.io/dataplane-mode") == "none",
            tunnel=pod.labels.get(TUNNEL_LABEL),
            marked=pod.labels.get(MARKER) == MARKED,
        )

    def _update_domain(self, changes: dict[Ref, Json | None]) -> None:
        [self._domain] = changes.values()
        domain = _read(self._domain) if self._domain else None
        if self._domain and domain is None:
            return  # the agents too keep the last readable version
        ambient = isinstance(domain, TrustDomain) and domain.ambient
        if ambient != self._ambient:
            self._ambient = ambient
            self._reconsider(self._pods)

    def _update_enrolment(self, changes: dict[Ref, Object | None]) -> None:
        for ref, found in changes.items():
            if isinstance(found, Namespace | ServiceAccount):
                self._enrolling[ref] = found
            else:
                self._enrolling.pop(ref, None)
        for namespace in {ref.namespace or ref.name for ref in changes}:
            self._reconsider(pod.ref for pod in self._pods_in[namespace])

    def _update_nodes(self, changes: dict[Ref, bool | None]) -> None:
        changed = {ref.name for ref, agentless in changes.items() if bool(agentless) != self._is_agentless(ref.name)}
        if changed:
            self._agentless_nodes ^= changed
            self._reconsider(ref for ref, pod in self._pods.items() if pod.node in changed)

    def _is_agentless(self, node: str) -> bool:
        return node in self._agentless_nodes

    def _update_pods(self, changes: dict[Ref, _PodFacts | None]) -> None:
        for ref, pod in changes.items():
            before = self._pods.pop(ref, None)
            if before:
                self._pods_in.update([ref.namespace], before, present=False)
            if pod:
                self._pods[ref] = pod
                self._pods_in.update([ref.namespace], pod, present=True)
        self._reconsider(changes)

    def _reconsider(self, refs: Iterable[Ref]) -> None:
        """Put each of these pods in the queue, or take it out. Record those that need the label and cannot have it."""
        for ref in refs:
            self._due.pop(ref, None)
            pod = self._pods.get(ref)
            if pod and self._patch_for(pod):
                self._due[ref] = None
                self._wake_up.set()
            elif pod and self._needs_label(pod) and pod.tunnel != HBONE and not pod.finished:
                self._note_failure(ref, f"someone else has set {TUNNEL_LABEL} to another value than {HBONE}")
            else:
                self._failures.pop(ref, None)

    def _needs_label(self, pod: _PodFacts) -> bool:
        """Whether a pod is enrolled, or will be when Istio's ambient mesh lets go of it. See `Endpoint.enrolled`."""
        namespace = self._enrolling.get(Ref(NAMESPACES.kind, "", pod.ref.namespace))
        account = self._enrolling.get(Ref(SERVICE_ACCOUNTS.kind, pod.ref.namespace, pod.service_account))
        if not (self._ambient and pod.enrollable) or self._is_agentless(pod.node):
            return False
        if all(found is None or found.mesh is Mesh.DISABLED for found in (namespace, account)):
            return False
        other_mesh = namespace.other_mesh if isinstance(namespace, Namespace) else None
        # If ztunnel does not serve the pod, the label would send Istio's proxies to a port on which nothing listens.
        return other_mesh is None or (other_mesh is OtherMesh.ISTIO_AMBIENT and not pod.shuns_ambient)

    def _patch_for(self, pod: _PodFacts) -> LabelPatch:
        if self._needs_label(pod):
            return {TUNNEL_LABEL: HBONE, MARKER: MARKED} if pod.tunnel is None and not pod.finished else {}
        if not pod.marked:
            return {}
        return {TUNNEL_LABEL: None, MARKER: None} if pod.tunnel == HBONE else {MARKER: None}

    async def _patch_due_pods(self) -> NoReturn:
        while True:
            while self._due:
                ref, _ = self._due.popitem()
                await self._patch(ref, self._pods[ref])
                await trio.sleep(PATCH_INTERVAL)
            self._wake_up = trio.Event()
            await self._wake_up.wait()

    async def _patch(self, ref: Ref, pod: _PodFacts) -> None:
        labels = self._patch_for(pod)
        # A starting pod changes so often that demanding its version would delay the label. A removal is in no hurry.
        precondition = {"uid": pod.uid} if labels.get(MARKER) else {"resourceVersion": pod.version}
        try:
            await self._api.merge(PODS.path(ref.namespace, ref.name), {"metadata": precondition | {"labels": labels}})
        except ApiError as error:
            # If the pod has changed or gone, the watch is about to say so.
            if not (error.is_conflict or error.status == HTTPStatus.NOT_FOUND):
                self._note_failure(ref, str(error))
        else:
            self._failures.pop(ref, None)
            log.info("tunnel label set" if labels.get(MARKER) else "tunnel label removed", pod=str(ref))

    def _note_failure(self, ref: Ref, reason: str) -> None:
        if ref not in self._failures:
            log.warning("tunnel label not changed", pod=str(ref), reason=reason)
        self._failures[ref] = reason

    async def _retry_failures(self) -> NoReturn:
        while True:
            await trio.sleep(_RETRY_INTERVAL)
            if not self._due:  # or else pods that keep failing could hold up the others for ever
                self._reconsider(list(self._failures))

    async def _report(self, stale_kinds: Callable[[], list[str]]) -> NoReturn:
        while True:
            try:
                if self._domain:
                    await self._write_condition(self._domain, stale_kinds())
                self._repeats.reset()
            except ApiError as error:
                if self._repeats.is_new(str(error)):
                    name = self._installation.trust_domain
                    log.warning("status not written", kind=TRUST_DOMAINS.kind, name=name, reason=str(error))
            await trio.sleep(_REPORT_INTERVAL)

    async def _write_condition(self, domain: Json, stale_kinds: list[str]) -> None:
        if self._ambient:
            conditions = stamp(domain, [self._condition(stale_kinds)])
            if not has_conditions(domain, conditions):
                await apply_status(self._api, TRUST_DOMAINS, domain, _FIELD_MANAGER, {"conditions": conditions})
        elif names.PODS_LABELLED in conditions_of(domain):
            await apply_status(self._api, TRUST_DOMAINS, domain, _FIELD_MANAGER, {})

    def _condition(self, stale_kinds: list[str]) -> StatusCondition:
        if self._failures:
            pods = sorted(self._failures)
            message = f"{some_of(list(map(str, pods)))}: {self._failures[pods[0]]}"
            return StatusCondition(names.PODS_LABELLED, "False", "Failed", message)
        if stale_kinds:
            message = f"the issuer's watches of {', '.join(stale_kinds)} are held up"
            return StatusCondition(names.PODS_LABELLED, "Unknown", "Stale", message)
        if self._due:
            return StatusCondition(names.PODS_LABELLED, "Unknown", "InProgress", "")
        return StatusCondition(names.PODS_LABELLED, "True", "Labelled", "")


def _read(document: Json) -> Object | None:
    return read_common_case(document) or read_document(document).object


def _is_agentless(document: Json) -> bool:
    node = _read(document)
    return isinstance(node, Node) and not can_run_agent(node.labels)
