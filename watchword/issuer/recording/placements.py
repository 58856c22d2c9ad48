"""Which workloads each node has, or had lately. A node may report flows only for those."""

from collections import Counter, defaultdict
from sys import intern
from typing import Any, NamedTuple

import trio

from policy.objects import Pod, Ref
from policy.readers.document import read_document
from policy.readers.fast_path import read_common_case
from watchword.kube.api import Api, Json
from watchword.kube.resources import PODS
from watchword.kube.watch import Watch
from watchword.observability.flow_record import RecordedEnd

# A Job's pod is often deleted before its flows are reported, and a node can be cut off from the API server for hours.
_REMEMBER_SECONDS = 24 * 3600
# The pairs of node and workload that are remembered for one namespace. A limit for each node would let one tenant push
# out another's, and would bound nothing, since a pod may name a node that does not exist.
_MAX_DEPARTED = 4096
_FORGET_INTERVAL = 3600
# What is saved for the next leader need only cover the time for which a healthy agent holds back its counts.
_SAVE_SECONDS = 3600
_MAX_SAVED = 512  # as the CRD allows


class PlacedPod(NamedTuple):
    """The little that is kept of each of the cluster's pods."""

    node: str
    subject: str  # as `subject_name` writes it
    uid: str


def subject_name(end: RecordedEnd) -> str:
    """A workload with the ServiceAccount that it runs as, such as `shop/deploy/web as web`."""
    return f"{end.namespace}/{end.workload} as {end.service_account}"


def read_placed_pod(document: Json) -> PlacedPod | None:
    """Returns None for a pod that has no node yet."""
    pod = read_common_case(document) or read_document(document).object
    if not isinstance(pod, Pod) or not pod.node:
        return None
    subject = subject_name(RecordedEnd(pod.ref.namespace, pod.workload, pod.service_account))
    return PlacedPod(pod.node, intern(subject), document["metadata"].get("uid", ""))


class Placements:
    """Follows the cluster's pods, and remembers the workloads of those that have gone."""

    def __init__(self) -> None:
        self._pods: dict[Ref, PlacedPod] = {}
        self._present: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by node, the pods of each subject
        self._departed: defaultdict[str, dict[str, float]] = defaultdict(dict)  # by node, when each left, oldest first
        # The same by namespace, as pairs of node and subject, oldest first.
        self._departures: defaultdict[str, dict[tuple[str, str], None]] = defaultdict(dict)
        self._watch: Watch[PlacedPod | None] | None = None

    async def follow(self, api: Api) -> None:
        # If an earlier watch failed, the new one would never report the pods that were deleted in between.
        self.update(dict.fromkeys(self._pods))
        self._watch = Watch(api, PODS, read_placed_pod, self.update, news_only=True)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch.run)
                while True:
                    await trio.sleep(_FORGET_INTERVAL)
                    self._forget_old_departures()
        finally:
            self._watch = None

    def is_current(self) -> bool:
        return self._watch is not None and not self._watch.stale

    def update(self, changes: dict[Ref, PlacedPod | None]) -> None:
        for ref, pod in changes.items():
            earlier = self._pods.pop(ref, None)
            if pod:
                self._pods[ref] = pod
                self._present[pod.node][pod.subject] += 1
            if earlier:
                self._remove(earlier)

    def subjects(self, node: str, seconds: float = _REMEMBER_SECONDS) -> list[str]:
        """Those that the node has, and then those that it has had in the last `seconds`, the latest first."""
        earliest = trio.current_time() - seconds
        departed = [subject for subject, left_at in self._departed.get(node, {}).items() if left_at >= earliest]
        return [*self._present.get(node, ()), *reversed(departed)]

    def to_save(self, node: str) -> list[str]:
        """The subjects to keep in the node's report, for a leader that starts after their pods have gone."""
        return sorted(set(self.subjects(node, _SAVE_SECONDS)[:_MAX_SAVED]))

    def uid_of(self, subject: RecordedEnd, pod_name: str) -> str | None:
        """The UID of a pod, if it exists and is one of that workload's."""
        pod = self._pods.get(Ref("Pod", subject.namespace, pod_name))
        return pod.uid if pod and pod.subject == subject_name(subject) else None

    def _remove(self, pod: PlacedPod) -> None:
        node, subject = pod.node, pod.subject
        self._present[node][subject] -= 1
        if self._present[node][subject]:
            return
        _discard(self._present, node, subject)
        self._forget(node, subject)  # if it has left before, so that it goes to the end of both orders
        self._departed[node][subject] = trio.current_time()
        departures = self._departures[_namespace_of(subject)]
        departures[node, subject] = None
        if len(departures) > _MAX_DEPARTED:
            self._forget(*next(iter(departures)))

    def _forget_old_departures(self) -> None:
        earliest = trio.current_time() - _REMEMBER_SECONDS
        for node, departed in list(self._departed.items()):
            for subject in [subject for subject, left_at in departed.items() if left_at < earliest]:
                self._forget(node, subject)

    def _forget(self, node: str, subject: str) -> None:
        _discard(self._departed, node, subject)
        _discard(self._departures, _namespace_of(subject), (node, subject))


def _namespace_of(subject: str) -> str:
    return subject.partition("/")[0]


def _discard(groups: defaultdict[str, Any], name: str, member: object) -> None:
    """Remove a member from a group, and the group too if that leaves it empty."""
    groups[name].pop(member, None)
    if not groups[name]:
        del groups[name]
