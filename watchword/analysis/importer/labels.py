"""Label selectors, as tests of a pod of which not everything is known."""

from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import NamedTuple

from policy.objects import NAMESPACE_NAME_LABEL
from policy.selectors import Operator, Selector
from watchword.analysis.importer.model import Candidate, PodTest, Truth, all_of, negation

# A mesh adds labels that start like this when it admits a pod, so a controller's template does not show them.
_INJECTED = ("service.istio.io/", "security.istio.io/", "topology.istio.io/", "linkerd.io/")


class Holder(Enum):
    """Where a label's value comes from."""

    POD = auto()
    NAMESPACE = auto()
    ACCOUNT = auto()
    NAMESPACE_NAME = auto()
    ACCOUNT_NAME = auto()
    ORCHESTRATOR = auto()  # Calico gives every pod the value k8s
    NONE = auto()  # no pod has it
    UNKNOWN = auto()  # the engine gives it a value that manifests do not show


class LabelKey(NamedTuple):
    """A key in a selector, with the engine's prefixes resolved."""

    holder: Holder
    name: str = ""


class _Gap(Enum):
    UNKNOWN = auto()  # it may have any value, or none
    UNNAMED = auto()  # it has a value, which is none of those that any rule names


def namespace_key(name: str) -> LabelKey:
    return LabelKey(Holder.NAMESPACE_NAME) if name == NAMESPACE_NAME_LABEL else LabelKey(Holder.NAMESPACE, name)


def pod_key(name: str) -> LabelKey:
    return LabelKey(Holder.POD, name)


def _value(pod: Candidate, key: LabelKey) -> str | _Gap | None:
    """An empty name counts as none. Calico's network sets have no ServiceAccount, and some have no namespace."""
    match key.holder:
        case Holder.POD:
            is_template = pod.source and pod.source[0].kind != "Pod"
            may_be_added = is_template and key.name.startswith(_INJECTED) and key.name not in (pod.labels or ())
            labels = None if may_be_added else pod.labels
        case Holder.NAMESPACE:
            labels = pod.namespace_labels
        case Holder.ACCOUNT:
            labels = pod.account_labels
        case Holder.NAMESPACE_NAME:
            return _Gap.UNNAMED if pod.namespace is None else pod.namespace or None
        case Holder.ACCOUNT_NAME:
            return _Gap.UNNAMED if pod.account is None else pod.account or None
        case Holder.ORCHESTRATOR:
            return None if pod.account == "" else "k8s"
        case Holder.NONE:
            return None
        case Holder.UNKNOWN:
            labels = None
    return _Gap.UNKNOWN if labels is None else labels.get(key.name)


def has_label(key: LabelKey) -> PodTest:
    def test(pod: Candidate) -> Truth:
        value = _value(pod, key)
        return Truth.MAYBE if value is _Gap.UNKNOWN else Truth.of(value is not None)

    return test


def label_passes(key: LabelKey, holds: Callable[[str], bool]) -> PodTest:
    def test(pod: Candidate) -> Truth:
        value = _value(pod, key)
        return Truth.MAYBE if isinstance(value, _Gap) else Truth.of(value is not None and holds(value))

    return test


class LabelTests:
    """Builds the tests of one selector, and notes the namespaces and ServiceAccounts that they name."""

    def __init__(self) -> None:
        self.namespaces: set[str] = set()
        self.accounts: set[str] = set()

    def is_in(self, key: LabelKey, values: Collection[str]) -> PodTest:
        if key.holder is Holder.NAMESPACE_NAME:
            self.namespaces.update(values)
        elif key.holder is Holder.ACCOUNT_NAME:
            self.accounts.update(values)

        def test(pod: Candidate) -> Truth:
            value = _value(pod, key)
            # A named account is a class of its own only in the namespaces that are known.
            anywhere = key.holder is Holder.ACCOUNT_NAME and pod.namespace is None
            return Truth.MAYBE if value is _Gap.UNKNOWN or anywhere else Truth.of(value in values)

        return test

    def in_namespace(self, namespace: str) -> PodTest:
        return self.is_in(LabelKey(Holder.NAMESPACE_NAME), [namespace])

    def of_selector(self, selector: Selector, key_of: Callable[[str], LabelKey] = pod_key) -> PodTest:
        tests = []
        for requirement in selector.requirements:
            key = key_of(requirement.key)
            test = self.is_in(key, requirement.values) if requirement.values else has_label(key)
            tests.append(negation(test) if requirement.operator in (Operator.NOT_IN, Operator.DOES_NOT_EXIST) else test)
        return all_of(tests)
