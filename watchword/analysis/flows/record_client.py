"""Reads the lasting record from the API server, as far as the user's permissions go."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from http import HTTPStatus

import trio

from watchword.analysis.flows.lasting_record import LastingRecord
from watchword.errors import WatchwordError
from watchword.kube.api import Api, ApiError
from watchword.kube.resources import FLOW_RECORDS, NAMESPACE_REPORTS, Resource


class NoRecordError(WatchwordError):
    """The cluster keeps no record, or none that this user may read."""

    def __init__(self, message: str, *, forbidden: bool = False) -> None:
        super().__init__(message)
        self.forbidden = forbidden


def fetch_record(
    api: Api, system_namespace: str, namespaces: Sequence[str], say: Callable[[str], None]
) -> LastingRecord:
    """The whole record, or if that is forbidden, that of `namespaces`. Raises NoRecordError."""
    record = LastingRecord(system_namespace, say)
    record.read_at = datetime.now(UTC)
    if _add(api, FLOW_RECORDS, "", record):
        _add(api, NAMESPACE_REPORTS, "", record)
    else:
        record.only = tuple(name for name in dict.fromkeys(namespaces) if _add(api, FLOW_RECORDS, name, record))
        forbidden = ", ".join(name for name in namespaces if name not in record.only)
        message = f"you may not list flowrecords in namespace {forbidden}"
        if not record.only:
            raise NoRecordError(message, forbidden=True)
        if forbidden:
            say(f"{message}, so its record is left out")
        for namespace in record.only:
            _add(api, NAMESPACE_REPORTS, namespace, record)
    if not record:
        raise NoRecordError("nothing has been recorded; the chart's flowRecord.enabled turns the lasting record on")
    return record


def _add(api: Api, resource: Resource, namespace: str, record: LastingRecord) -> bool:
    """Add the objects of one namespace, or of all. Returns False if that is forbidden."""
    try:
        items = trio.run(api.items, resource.path(namespace))
    except ApiError as error:
        if error.status == HTTPStatus.FORBIDDEN:
            return False
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        if resource is FLOW_RECORDS:
            raise NoRecordError("this cluster keeps no lasting record, as it has no FlowRecord kind") from None
        items = []  # a rollback removes NamespaceReports, and keeps the records
    for item in items:
        record.add(item | {"kind": resource.kind})
    return True
