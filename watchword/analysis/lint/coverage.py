"""Whether one subject, peer or list of ports includes another, whatever pods the cluster has.

The answers come from the selectors alone. A selection by label and one by identity are both turned into a list of
requirements, so that they can be compared. Where inclusion cannot be proved the answer is no, so lint may miss a dead
rule but does not report a live one.
"""

from collections.abc import Iterable

from policy import spans
from policy.objects import NAMESPACE_NAME_LABEL
from policy.peers import DomainName, Group, LocalIdentities, Networks, Nodes, Peer, Pods
from policy.ports import MAX_PORT, NamedPort, Port, PortRange, Protocol
from policy.rules import Subject
from policy.selectors import Operator, Requirement
from watchword.analysis.domain_names import EVERY_ADDRESS

Selection = Pods | LocalIdentities

# The prefix of a requirement's key says whether it is about a namespace's label, a pod's label or the ServiceAccount.
_ON_NAMESPACE, _ON_POD, _ACCOUNT = "namespace ", "pod ", "account"
_NAMESPACE = _ON_NAMESPACE + NAMESPACE_NAME_LABEL


def namespace_of(selection: Selection) -> str | None:
    """The namespace to which the selection is confined, or None if it is not confined to one."""
    named = (
        requirement
        for requirement in _requirements(selection)
        if (requirement.key, requirement.operator) == (_NAMESPACE, Operator.IN)
    )
    return selection.namespace or next(
        (requirement.values[0] for requirement in named if len(requirement.values) == 1), None
    )


def subject_covers(wide: Subject, narrow: Subject) -> bool:
    """Whether `wide` selects every pod that `narrow` does."""
    return all(any(_implies(own, other) for other in _alternatives(wide)) for own in _alternatives(narrow))


def peer_covers(wide: Peer, narrow: Peer) -> bool:
    """Whether `wide` matches every peer that `narrow` does."""
    match wide, narrow:
        case Group.ANYONE, _:
            return True
        case ((Pods() | LocalIdentities()) as outer, (Pods() | LocalIdentities()) as inner):
            return _implies(_requirements(inner), _requirements(outer))
        case Networks() as block, Networks() as part:
            return block.anonymous_only <= part.anonymous_only and not (part.addresses - block.addresses).size
        case Nodes(selector, listed_only), Nodes(inner_selector, inner_listed_only):
            return listed_only <= inner_listed_only and _implies(inner_selector.requirements, selector.requirements)
        case DomainName() as pattern, DomainName(name):
            return pattern.matches_name(name)
        case Networks(addresses), DomainName():
            return not (EVERY_ADDRESS - addresses).size
        case (Group.ANONYMOUS, Nodes() | Networks(anonymous_only=True) | DomainName()):
            return True
    return wide == narrow


def is_never_a_pod(peer: Peer) -> bool:
    if isinstance(peer, Networks):
        return peer.anonymous_only
    return isinstance(peer, Nodes | DomainName) or peer is Group.ANONYMOUS


def peers_are_apart(first: Peer, second: Peer) -> bool:
    """Whether no pod can match both, because they demand different values for the same key."""
    if not (isinstance(first, Selection) and isinstance(second, Selection)):
        return False
    return any(
        one.key == other.key and one.operator is other.operator is Operator.IN and not {*one.values} & {*other.values}
        for one in _requirements(first)
        for other in _requirements(second)
    )


def ports_cover(wide: Iterable[tuple[Port, ...] | None], narrow: tuple[Port, ...] | None) -> bool:
    """Whether the ports of several rules together include those of another. None means every port."""
    wide = list(wide)
    if None in wide or narrow is None:
        return None in wide
    together = [port for ports in wide for port in ports or ()]
    return all(_port_is_among(port, together) for port in narrow)


def _port_is_among(port: Port, others: list[Port]) -> bool:
    if isinstance(port, NamedPort):
        protocols = [port.protocol] if port.protocol else list(Protocol)
        return (
            port in others
            or NamedPort(port.name, None) in others
            or all(_port_is_among(PortRange(protocol, 1, MAX_PORT), others) for protocol in protocols)
        )
    ranges = [
        (other.first, other.last)
        for other in others
        if isinstance(other, PortRange) and other.protocol is port.protocol
    ]
    return not spans.subtract([(max(port.first, 1), port.last)], ranges)


def _alternatives(subject: Subject) -> list[list[Requirement]]:
    """The subject as lists of requirements. It selects a pod that meets all the requirements of any one list."""
    excepted = [Requirement(_NAMESPACE, Operator.NOT_IN, (name,)) for name in subject.except_namespaces]
    return [_requirements(selection) + excepted for selection in subject.any_of]


def _requirements(selection: Selection) -> list[Requirement]:
    found = [Requirement(_NAMESPACE, Operator.IN, (selection.namespace,))] if selection.namespace else []
    if isinstance(selection, LocalIdentities):
        account = selection.service_account
        return found + ([Requirement(_ACCOUNT, Operator.IN, (account,))] if account else [])
    for prefix, selector in ((_ON_NAMESPACE, selection.namespaces), (_ON_POD, selection.pods)):
        found += (
            Requirement(prefix + requirement.key, requirement.operator, requirement.values)
            for requirement in selector.requirements
        )
    return found


def _implies(known: Iterable[Requirement], wanted: Iterable[Requirement]) -> bool:
    """Whether whatever meets all of `known` also meets all of `wanted`."""
    known = list(known)
    return all(any(one.key == other.key and _follows(one, other) for one in known) for other in wanted)


def _follows(known: Requirement, wanted: Requirement) -> bool:
    """Whether whatever meets `known` also meets `wanted`, for two requirements on the same key."""
    match known.operator:
        case Operator.IN:
            return all(wanted.matches({known.key: value}) for value in known.values)
        case Operator.DOES_NOT_EXIST:
            return wanted.matches({})
    return known.operator is wanted.operator and {*wanted.values} <= {*known.values}
