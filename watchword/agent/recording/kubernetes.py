"""Keeping a node's report in its FlowReport. Only an agent in a cluster imports this."""

from http import HTTPStatus

import msgspec

from watchword.agent.recording.destinations import (
    ReportChangedError,
    ReportForbiddenError,
    ReportRejectedError,
    StoredReport,
)
from watchword.errors import WatchwordError
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.node_objects import owner_references
from watchword.kube.resources import FLOW_REPORTS
from watchword.observability.flow_record import FlowReport

_ERRORS: dict[int, type[WatchwordError]] = {
    HTTPStatus.FORBIDDEN: ReportForbiddenError,
    HTTPStatus.NOT_FOUND: ReportChangedError,  # it has been deleted since it was read
    HTTPStatus.CONFLICT: ReportChangedError,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: ReportRejectedError,
    HTTPStatus.UNPROCESSABLE_ENTITY: ReportRejectedError,
}


class KubernetesDestination:
    """A write names the version that was read, so one that an earlier agent left on its way cannot undo a later one."""

    def __init__(self, api: Api, node: str) -> None:
        self._api = api
        self._node = node
        self._metadata: Json | None = None  # as last read

    async def read(self) -> StoredReport:
        try:
            found = await self._api.find(FLOW_REPORTS.path(name=self._node))
        except ApiError as error:
            raise _classified(error) from None
        self._metadata = found["metadata"] if found else None
        if found is None:
            return StoredReport(None)
        recorded = found.get("status", {}).get("recorded", 0)
        try:
            return StoredReport(msgspec.convert(found["spec"], FlowReport), recorded)
        except msgspec.ValidationError:  # a later version has written it, and it is replaced
            return StoredReport(None, recorded)

    async def write(self, report: FlowReport) -> None:
        metadata = self._metadata or {"name": self._node}
        if not metadata.get("ownerReferences"):
            metadata["ownerReferences"] = await owner_references(self._api, self._node)
        body = {"apiVersion": FLOW_REPORTS.api_version, "kind": FLOW_REPORTS.kind, "metadata": metadata}
        method, name = ("PUT", self._node) if self._metadata else ("POST", "")
        try:
            await self._api.call(method, FLOW_REPORTS.path(name=name), body | {"spec": msgspec.to_builtins(report)})
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND and method == "POST":
                raise ReportForbiddenError(f"the cluster has no CRD {FLOW_REPORTS.plural}.watchword.dev") from None
            raise _classified(error) from None


def _classified(error: ApiError) -> WatchwordError:
    return _ERRORS[error.status](str(error)) if error.status in _ERRORS else error
