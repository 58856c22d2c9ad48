"""Tells the files that merely lie beside manifests, such as a values.yaml, from manifests that have a mistake.

Skipping a policy would give a wrong answer, while refusing a neighbour only costs the user an --exclude. So a file is
read as a manifest if it shows any sign of being one.
"""

import re

from policy.readers.field import closest
from watchword.sources.documents import Document

_MANIFEST_KEYS = ("apiVersion", "kind", "metadata", "spec")
_TYPO_SIMILARITY = 0.75
_MAX_KEYS_COMPARED = 100
# These are looked for in the text, so that they are found at any depth, and whatever is wrong with the syntax.
_POLICY_WORDS = re.compile(
    r"""\bkind["']?\s{0,9}[:=]\s{0,9}["']?(\w{0,40}Policy|TrustDomain)\b"""
    r"|\b(networking\.k8s\.io|watchword\.dev)/v[0-9]",
    re.IGNORECASE,
)
_MANIFEST_WORDS = re.compile(r"""\b(apiVersion|kind|podSelector)["']?\s{0,9}:""", re.IGNORECASE)
_POLICY_KEYS = {"podSelector", "policyTypes", "subject", "isolate", "defaultDeny"}
_RULE_KEYS = ("ingress", "egress")


def may_hold_manifests(text: str, documents: list[Document] | None) -> bool:
    """`documents` is None if the text cannot be parsed."""
    if _POLICY_WORDS.search(text):
        return True
    if documents is None:
        return _MANIFEST_WORDS.search(text) is not None
    return not documents or any(_resembles_manifest(document.value) for document in documents)


def is_plainly_data(documents: list[Document] | None) -> bool:
    """Whether a file with no manifest looks like settings or data, and not like the remains of a failed export."""
    return documents is not None and all(map(_is_data, (document.value for document in documents)))


def _resembles_manifest(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_resembles_manifest, value))
    if not isinstance(value, dict):
        return False
    meant = {closest(key, _MANIFEST_KEYS, _TYPO_SIMILARITY) for key in list(value)[:_MAX_KEYS_COMPARED]}
    if len(meant.union(value).intersection(_MANIFEST_KEYS)) > 1:
        return True
    return _resembles_policy(value) or _resembles_policy(value.get("spec")) or _resembles_manifest(value.get("items"))


def _resembles_policy(spec: object) -> bool:
    """A chart's values often have `ingress` too, but as a mapping and not as a list of rules."""
    return isinstance(spec, dict) and (
        not _POLICY_KEYS.isdisjoint(spec) or any(isinstance(spec.get(key), list) for key in _RULE_KEYS)
    )


def _is_data(value: object) -> bool:
    """A tool's message, such as `Error from server (Forbidden): ...`, is valid YAML."""
    if isinstance(value, dict):
        return not any(re.match(r"error\b", key, re.IGNORECASE) for key in value)
    return isinstance(value, list)
