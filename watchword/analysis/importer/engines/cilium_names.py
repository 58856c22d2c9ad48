"""Reads the DNS names in Cilium's rules: `toFQDNs`, and the `rules.dns` of the Allow that goes with it.

Cilium's `*` stays within one label, and Watchword's `*.` spans one or more. So `*.example.com` is wider here than
there. Only Cilium's `**.example.com` means the same as it.

Cilium learns addresses from its DNS proxy, and a pod's look-ups pass that only if a policy has `rules.dns` for the pod.
"""

import re
from collections import defaultdict

from policy.readers.field import Field, quote
from watchword.analysis.domain_names import parse_domain_name

_ANY_DEPTH = re.compile(r"\*{2,}\.")
_EVERY_NAME = re.compile(r"\*+\.?")

ANY_DEPTH_REMARK = "Cilium's **. is taken to match one or more labels. Before Cilium 1.19, it matched only one."
QUERIES_REMARK = "An Allow of every DNS query (rules.dns) becomes a plain Allow of its ports. Nothing inspects them."
LIMITED_QUERIES = (
    "limits DNS queries, which Watchword does not filter (restore it from its comment, for names to resolve)"
)


def read_names(field: Field) -> dict[str, tuple[str, ...]]:
    """The entries of a `toFQDNs`, as Watchword's names, by the reason that they are not exact. That may be empty."""
    found = defaultdict[str, tuple[str, ...]](tuple)
    for entry in field.items():
        name, doubt = _read_entry(entry.mapping("matchName", "matchPattern"))
        found[doubt] += (name,) if name and name not in found[doubt] else ()
    return found


def has_any_depth(field: Field) -> bool:
    """Whether a `toFQDNs` has a pattern that begins with `**.`."""
    return any(_ANY_DEPTH.match(entry["matchPattern"].text()) for entry in field.items())


def uses_dns_proxy(spec: Field) -> bool:
    """Whether a policy sends its pods' look-ups through Cilium's DNS proxy."""
    return any(has_only_dns_rules(entry) for rule in spec["egress"].items() for entry in rule["toPorts"].items())


def has_only_dns_rules(entry: Field) -> bool:
    """Whether the `rules` of an entry of `toPorts` are about DNS queries and nothing else."""
    return list(entry["rules"].entries()) == ["dns"] and bool(entry["rules"]["dns"].value)


def allows_every_query(entry: Field) -> bool:
    queries = entry["rules"]["dns"].items() if has_only_dns_rules(entry) else []
    return any(list(query.entries()) == ["matchPattern"] and _is_every_name(query) for query in queries)


def _is_every_name(query: Field) -> bool:
    return _EVERY_NAME.fullmatch(query["matchPattern"].text()) is not None


def _read_entry(entry: Field) -> tuple[str | None, str]:
    """The nearest name that Watchword has, if any, and why it is not exact."""
    exact, pattern = entry["matchName"].text(), entry["matchPattern"].text()
    if bool(exact) == bool(pattern):
        return None, "has an entry of toFQDNs without exactly one of matchName and matchPattern"
    any_depth = _ANY_DEPTH.match(pattern)
    name = parse_domain_name(f"*.{pattern[any_depth.end() :]}" if any_depth else exact or pattern)
    if name is None or "*" in exact:
        return None, f"has the name {quote(exact or pattern)}, for which Watchword has no equivalent"
    if name.startswith("*.") and not any_depth:
        return name, f"has {quote(pattern)}, which is one label in Cilium and would be any number here (unlike **.)"
    return name, ""
