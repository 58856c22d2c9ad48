"""Cuts an agent's report down to what concerns one namespace's pods.

An agent's free text may name any pod on its node. So a namespace gets only its own entries, and yes-or-no facts.
"""

import re

from watchword.kube.excerpt import NodeExcerpt
from watchword.observability.agent_state import NoReport
from watchword.observability.condition import Condition, NamedCount

_FLAGS = ("unready", "observing", "stale", "behind", "cni_config_rewritten", "warnings")
# The fields of Condition that list pods or identities, with a remark that is only about that pod.
_LISTS = (
    *("failed_pods", "uncovered_pods", "identities_at_risk", "bypassed_pods", "failed_pod_tables"),
    *("pods_with_other_interfaces", "untested_pods", "pods_with_own_rules", "pods_started_without_plugin"),
    *("unenrolled_runtime_pods", "other_mesh_pods", "pods_in_both_meshes", "pods_with_network_capabilities"),
)
# These remarks name peers or change with every connection, so they are left out.
_LISTS_WITHOUT_REMARKS = ("impaired_pod_tables", "mixed_frontends", "plaintext_pods")
_NO_REMARK = "its peers are not shown here"
# A message of libnftables quotes the line that failed, which may have other pods' addresses or a withheld rule's name.
_FROM_NFTABLES = re.compile(r"\b(Error|Warning): ")
_NFTABLES_FAILED = "nftables refused its rules, for a reason that is not shown here"


def node_excerpt(node: str, state: Condition | NoReport, namespace: str, trust_domain: str) -> NodeExcerpt | None:
    """None if nothing that concerns the namespace is wrong."""
    if isinstance(state, NoReport):
        return NodeExcerpt(node, problem=state.concern.problem)
    own = f"{namespace}/", f"spiffe://{trust_domain}/ns/{namespace}/"
    pods, truncated = {}, []
    for field in (*_LISTS, *_LISTS_WITHOUT_REMARKS):
        listed: NamedCount = getattr(state, field)
        entries = {name: _remark(field, text) for name, text in listed.entries.items() if name.startswith(own)}
        if entries:
            pods[field] = entries
        if listed.omitted > 0:
            truncated.append(field)
    flags = tuple(flag for flag in _FLAGS if getattr(state, flag))
    return NodeExcerpt(node, flags=flags, pods=pods, truncated=tuple(truncated)) if flags or pods or truncated else None


def _remark(field: str, text: str) -> str:
    if field in _LISTS_WITHOUT_REMARKS:
        return _NO_REMARK
    return _NFTABLES_FAILED if _FROM_NFTABLES.search(text) else text
