"""Reads single namespaces from the API server, for a user who may not list across the cluster."""

from collections.abc import Iterable
from datetime import UTC, datetime
from http import HTTPStatus

import trio

from watchword.kube import names
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.excerpt import HEARTBEAT_LEASE, ExcerptHeartbeat
from watchword.kube.resources import (
    ADDRESS_CLAIMS,
    LEASES,
    NAMESPACE_REPORTS,
    NAMESPACES,
    NODES,
    POD_POOLS,
    POLICIES_WITH_STATUS,
    SERVICE_CIDRS,
    TRUST_DOMAINS,
    Resource,
)
from watchword.sources.files import FileFinding
from watchword.sources.listing import Listing
from watchword.sources.namespace_facts import NamespaceFacts

_CLUSTER_WIDE = {NODES, SERVICE_CIDRS, TRUST_DOMAINS, ADDRESS_CLAIMS, *POD_POOLS} | {
    resource for resource in POLICIES_WITH_STATUS if resource.kind != "IdentityPolicy"
}


def is_forbidden(error: ApiError) -> bool:
    return error.status == HTTPStatus.FORBIDDEN


def read_namespaces(api: Api, wanted: Iterable[str], refusal: ApiError) -> list[NamespaceFacts]:
    """Those of the namespaces that the user may read. Raises if there is none.

    `refusal` is how the server answered a listing across the cluster.
    """
    found, errors = [], {}
    for name in dict.fromkeys(wanted):
        try:
            found.append(_read(api, name))
        except ApiError as error:
            if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                raise
            errors[name] = error
    if not found:
        name, reason = next(iter(errors.items()))
        advice = f"nor can namespace {name} be read by itself ({reason}); name a namespace of yours with -n"
        raise ApiError(f"{refusal}; {advice}", refusal.status)
    return found


def _read(api: Api, name: str) -> NamespaceFacts:
    listing = _NamespaceListing(api, name)
    facts = NamespaceFacts(name, listing.manifests, findings=listing.findings, unlisted=listing.unlisted)
    # The heartbeat must be read first, or it could vouch for a newer report than the one in hand. But the report says
    # where the heartbeat is. So the report is read twice.
    path = NAMESPACE_REPORTS.path(name, names.NAMESPACE_REPORT)
    first = facts.with_report(_find(api, path))
    if first.excerpt is None:
        return first
    lease = _find(api, LEASES.path(first.excerpt.settings.system_namespace, HEARTBEAT_LEASE))
    heartbeat = ExcerptHeartbeat.from_lease(lease) if lease else None
    return facts.with_report(_find(api, path)).with_heartbeat(heartbeat, datetime.now(UTC))


def _find(api: Api, path: str) -> Json | None:
    """None if the object does not exist, or may not be read."""
    try:
        return trio.run(api.find, path)
    except ApiError as error:
        if is_forbidden(error):
            return None
        raise


class _NamespaceListing(Listing):
    """A Listing of one Namespace and the objects in it."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._namespace = namespace
        super().__init__(api)

    def _list(self, api: Api, resource: Resource) -> list[Json]:
        if resource == NAMESPACES:
            return [trio.run(api.call, "GET", resource.path(name=self._namespace))]
        if resource in _CLUSTER_WIDE:
            return []
        try:
            return trio.run(api.items, resource.path(self._namespace))
        except ApiError as error:
            if resource.dispensable and is_forbidden(error):
                message = f"may not be listed in namespace {self._namespace}, so something may be missing"
                self.unlisted.append(FileFinding(resource.plural, None, None, message, warning=True))
            elif not (resource.optional and error.status == HTTPStatus.NOT_FOUND):
                raise
        return []
