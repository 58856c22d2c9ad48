"""Manifest files as a stream of object events."""

from collections.abc import Sequence

import structlog

from policy.events import Deleted, Event, Object
from policy.objects import Ref
from watchword.sources.files import Manifests, objects_of

log = structlog.get_logger()


class FileSource:
    def __init__(self, paths: Sequence[str], default_namespace: str) -> None:
        self._paths = paths
        self._default_namespace = default_namespace
        self._objects: dict[Ref, Object] = {}

    def read(self) -> list[Event]:
        """What has changed since the last reading. Files with an error raise, and count for nothing. Blocks."""
        manifests = Manifests(self._paths, self._default_namespace)
        before, self._objects = self._objects, {each.ref: each for each in objects_of(manifests.whole_state())}
        for warning in manifests.warnings:
            log.warning("manifest warning", finding=str(warning))
        changed = [each for ref, each in self._objects.items() if before.get(ref) != each]
        return [*(Deleted(ref) for ref in before if ref not in self._objects), *changed]
