"""Cuts an agent's report down to what concerns one namespace's pods.

An agent's free text may name any pod on its node. So a namespace gets only its own entries, and yes-or-no facts.
"""

from watchword.kube.excerpt import NodeExcerpt
from watchword.observability.agent_state import NoReport
from watchword.observability.condition import Condition, NamedCount

_FLAGS = ("unready", "observing", "stale", "behind", "cni_config_rewritten")
# The fields of Condition that list pods or identities, with a remark that is only about that pod.
_LISTS = (
    *("failed_pods", "uncovered_pods", "identities_at_risk", "bypassed_pods", "failed_pod_tables"),
    *("pods_with_other_interfaces", "untested_pods", "pods_with_own_rules", "pods_started_without_plugin"),
    *("unenrolled_runtime_pods", "other_mesh_pods", "pods_in_both_meshes", "pods_with_network_capabilities"),
)
# These remarks name peers or change with every connection, so they are left out.
_LISTS_WITHOUT_REMARKS = ("impaired_pod_tables", "mixed_frontends", "plaintext_pods")
_NO_REMARK = "its peers are not shown here"


def node_excerpt(node: str, state: Condition | NoReport, namespace: str, trust_domain: str) -> NodeExcerpt | None:
    """None if nothing that concerns the namespace is wrong."""
    if isinstance(state, NoReport):
        return NodeExcerpt(node, problem=state.concern.problem)
    own = f"{namespace}/", f"spiffe://{trust_domain}/ns/{namespace}/"
    pods, truncated = {}, []
    for field in (*_LISTS, *_LISTS_WITHOUT_REMARKS):
        listed: NamedCount = getattr(state, field)
        entries = {
            name: text if field in _LISTS else _NO_REMARK
            for name, text in listed.entries.items()
            if name.startswith(own)
        }
        if entries:
            pods[field] = entries
        if listed.omitted > 0:
            truncated.append(field)
    flags = tuple(flag for flag in _FLAGS if getattr(state, flag))
    return NodeExcerpt(node, flags=flags, pods=pods, truncated=tuple(truncated)) if flags or pods or truncated else None
