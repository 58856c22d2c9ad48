"""Telling what kind of object a document is, and handing it to that kind's reader."""

import re
from collections.abc import Callable
from typing import NamedTuple

from policy.events import Object
from policy.objects import MESH_LABEL, AddressClaim, Ref, TrustDomain
from policy.readers import admin, core, identity_policy, network_policy, services, trust_domain
from policy.readers.field import Field, Problem, closest, one_of, quote
from policy.readers.pod_pools import read_pod_pool
from policy.readers.values import read_name

_UPSTREAM_GROUP, _OWN_GROUP = "policy.networking.k8s.io", "watchword.dev"
_METADATA = (
    *("name", "namespace", "labels", "annotations", "uid", "generateName", "selfLink", "resourceVersion"),
    *("generation", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
    *("ownerReferences", "finalizers", "managedFields", "clusterName"),
)
# How similar an apiVersion, or a kind, must be to a known one to count as a typing mistake.
_VERSION_SIMILARITY, _KIND_SIMILARITY = 0.9, 0.8
_PLAIN = re.compile(r"[A-Za-z0-9./-]+")


class _Kind(NamedTuple):
    api_version: str
    read: Callable[[Ref, Field], Object]
    namespaced: bool


_POLICIES = {
    "NetworkPolicy": _Kind("networking.k8s.io/v1", network_policy.read_network_policy, True),
    "AdminNetworkPolicy": _Kind(f"{_UPSTREAM_GROUP}/v1alpha1", admin.read_admin_network_policy, False),
    "BaselineAdminNetworkPolicy": _Kind(f"{_UPSTREAM_GROUP}/v1alpha1", admin.read_baseline_admin_network_policy, False),
    "ClusterNetworkPolicy": _Kind(f"{_UPSTREAM_GROUP}/v1alpha2", admin.read_cluster_network_policy, False),
    "IdentityPolicy": _Kind(f"{_OWN_GROUP}/v1alpha1", identity_policy.read_identity_policy, True),
    "ClusterIdentityPolicy": _Kind(f"{_OWN_GROUP}/v1alpha1", identity_policy.read_cluster_identity_policy, False),
}
_KINDS = _POLICIES | {
    "Namespace": _Kind("v1", core.read_namespace, False),
    "ServiceAccount": _Kind("v1", core.read_service_account, True),
    "Node": _Kind("v1", core.read_node, False),
    "AddressClaim": _Kind(f"{_OWN_GROUP}/v1alpha1", core.read_address_claim, False),
    "Pod": _Kind("v1", core.read_pod, True),
    "Service": _Kind("v1", services.read_service, True),
    "EndpointSlice": _Kind("discovery.k8s.io/v1", services.read_endpoint_slice, True),
    "ServiceCIDR": _Kind("networking.k8s.io/v1", services.read_service_cidr, False),
    "TrustDomain": _Kind(f"{_OWN_GROUP}/v1alpha1", trust_domain.read_trust_domain, False),
}
# What Watchword itself writes. A saved copy may lie among manifests, and decides nothing.
_REPORTS = ("FlowRecord", "FlowReport", "NamespaceReport")


class ReadResult(NamedTuple):
    """The object that a document describes, and the problems found in it.

    A file with any error is refused. An object from the API server cannot be, so `object` is given even with errors,
    and its bad rules fail closed.

    `object` is None for an unrelated kind, and where an error has no safe reading, such as one in a policy's subject.
    """

    object: Object | None
    problems: list[Problem]


def read_document(value: object, default_namespace: str = "default") -> ReadResult:
    """Read one decoded manifest, of any kind. A namespaced object that names no namespace gets the default."""
    document = Field(value)
    name = _identify(document)
    if name is None:
        return ReadResult(None if document.failed else read_pod_pool(document), document.problems)
    kind = _KINDS[name]
    if name in _POLICIES:
        document.mapping("apiVersion", "kind", "metadata", "spec", "status")
    metadata = document["metadata"].required("metadata with a name").mapping(*_METADATA)
    namespace = ""
    if kind.namespaced:
        given = metadata["namespace"]
        namespace = read_name(given) if given.value not in (None, "") else default_namespace
    read = kind.read(Ref(name, namespace, read_name(metadata["name"].required("the object's name"))), document)
    usable = all(problem.warning or _fails_closed(read, problem) for problem in document.problems)
    return ReadResult(read if usable else None, document.problems)


def _fails_closed(read: Object, problem: Problem) -> bool:
    """Whether the reader has given this error a safe meaning, so that the object can still be used."""
    match problem.path:
        case ("spec", "ingress" | "egress", int(), *_):
            return True
        case ("spec", "bundle"):  # a TrustDomain keeps its addresses, with no root, so that they never get plaintext
            return isinstance(read, TrustDomain)
        case ("spec", "addresses", *_):
            return isinstance(read, AddressClaim)
    return problem.path == ("metadata", "labels", MESH_LABEL)  # a bad value means `enforce`


def _identify(document: Field) -> str | None:
    """The document's kind, or None if Watchword does not read it.

    A kind or apiVersion that looks like a typing mistake is an error, since skipping a policy would fail open.
    """
    if not isinstance(document.value, dict):
        document.error(f"this is {quote(document.value)}, not a manifest; write a mapping with apiVersion and kind")
        return None
    missing = [key for key in ("apiVersion", "kind") if document[key].value in (None, "")]
    if missing:
        document.error(f"this is not a manifest: it has no {' and no '.join(missing)}; write {' and '.join(missing)}")
        return None
    version, name = document["apiVersion"].text(), document["kind"].text()
    for key, text in (("apiVersion", version), ("kind", name)):
        if text and not _PLAIN.fullmatch(text):
            document[key].error(f"is {quote(text)}; write it in plain ASCII, with no spaces")
    if document.failed:
        return None
    group = version.rpartition("/")[0] or ("" if version.startswith("v") else version)

    kind = _KINDS.get(name)
    if kind:
        if version == kind.api_version:
            return name
        if _is_kubernetes_or_ours(group) or closest(version, [kind.api_version], _VERSION_SIMILARITY):
            document["apiVersion"].error(f"is {quote(version)}; for a {name} write {kind.api_version}")
        elif name in _POLICIES:
            document["apiVersion"].warn(f"this {name} of {quote(group)} is another project's, and is skipped")
    elif group == _OWN_GROUP and name in _REPORTS:
        return None
    elif group in (_UPSTREAM_GROUP, _OWN_GROUP):
        known = [other for other, kind in _KINDS.items() if kind.api_version.startswith(f"{group}/")]
        document["kind"].error(f"is {quote(name)}; write {closest(name, known) or one_of(known)}")
    else:
        known = [other for other, kind in _KINDS.items() if kind.api_version == version]
        meant = closest(name, known, _KIND_SIMILARITY)
        if meant:
            document["kind"].error(f"is {quote(name)}; write {meant}")
    return None


def _is_kubernetes_or_ours(group: str) -> bool:
    known = {kind.api_version.rpartition("/")[0] for kind in _KINDS.values()}
    return "watchword" in group or group == "extensions" or group in known
