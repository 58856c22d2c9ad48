"""Pods that a policy would select, for the checks to try where the files lack the real ones."""

from ipaddress import IPv4Address

from policy.flow import Endpoint
from policy.objects import NAMESPACE_NAME_LABEL, Namespace, Pod, Ref
from policy.peers import LocalIdentities, Pods
from policy.selectors import Operator, Selector
from watchword.analysis.lint.context import LintContext


def made_up_pod(context: LintContext, selection: Pods | LocalIdentities) -> Endpoint:
    """A pod with just what the selection asks for. A Namespace that is known keeps its labels, and so may not match."""
    selectors = Pods(selection.namespace) if isinstance(selection, LocalIdentities) else selection
    account = selection.service_account if isinstance(selection, LocalIdentities) else None
    labels = _satisfying(selectors.namespaces)
    name = labels.setdefault(NAMESPACE_NAME_LABEL, selection.namespace or "any")
    pod = Pod(Ref("Pod", name, ""), "", _satisfying(selectors.pods), account or "default", "", ())
    namespace = context.cluster.get(Namespace, "", name)
    return Endpoint(IPv4Address(0), pod, namespace_labels=namespace.labels if namespace else labels)


def _satisfying(selector: Selector) -> dict[str, str]:
    """The fewest labels that meet the selector's requirements for a label to be present."""
    wanted = (
        requirement for requirement in selector.requirements if requirement.operator in (Operator.IN, Operator.EXISTS)
    )
    return {requirement.key: requirement.values[0] if requirement.values else "" for requirement in wanted}
