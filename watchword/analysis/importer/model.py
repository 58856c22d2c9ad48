"""The one rule model into which every other engine's policies are read."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, IntEnum, auto
from typing import NamedTuple, TypeVar

from msgspec import Struct

from policy.addresses import AddressSet
from policy.flow import Direction
from policy.objects import Ref
from policy.ports import DeclaredPort, NamedPort
from policy.readers.field import FieldPath
from policy.selectors import Labels
from policy.spans import Spans
from watchword.analysis.importer.regions import ALL_SLOTS
from watchword.sources.files import FileFinding

Tested = TypeVar("Tested")


class Truth(IntEnum):
    """The answer of a test that cannot always be decided. `min` is "and", and `max` is "or"."""

    NO = 0
    MAYBE = 1
    YES = 2

    @staticmethod
    def of(holds: object) -> "Truth":
        return _YES if holds else _NO


# Every rule is tried on every peer, and to look up an enum's member takes longer than most tests do.
_NO, _YES = Truth.NO, Truth.YES
_NEGATIONS = (Truth.YES, Truth.MAYBE, Truth.NO)


class Candidate(Struct, frozen=True, eq=False):
    """A pod that a selector is tried on. None means that the input does not say.

    A placeholder has no labels. It stands for pods that are not in the input: those of one ServiceAccount, or with no
    `account`, of every account that nothing names, or with no `namespace`, of every namespace that nothing names.
    """

    namespace: str | None
    account: str | None = None
    labels: Labels | None = None
    namespace_labels: Labels | None = None
    account_labels: Labels | None = None
    annotations: Labels = {}
    ports: tuple[DeclaredPort, ...] | None = None
    source: tuple[Ref, FieldPath] | None = None  # the object that has its metadata, and the path to that

    @property
    def is_placeholder(self) -> bool:
        return self.labels is None


class Counterpart(Struct, frozen=True):
    """The peer of a connection: a pod, an identity of another trust domain, or an address that has no identity."""

    pod: Candidate | None = None
    foreign: bool = False
    trust_domain: str | None = None  # of a foreign identity. None: any that nothing names
    path: str | None = None  # of a foreign identity. None: any that nothing names
    addresses: AddressSet | None = None  # where it may be. None: a trust domain that is not in the input
    node: bool = False
    mtls: bool = False


PodTest = Callable[[Candidate], Truth]
PeerTest = Callable[[Counterpart], Truth]


def always(_: object) -> Truth:
    return Truth.YES


def perhaps(_: object) -> Truth:
    return Truth.MAYBE


def all_of(tests: Iterable[Callable[[Tested], Truth]]) -> Callable[[Tested], Truth]:
    listed = tuple(tests)

    def test(tested: Tested) -> Truth:
        answer = _YES
        for part in listed:
            own = part(tested)
            if own is _NO:
                return own
            answer = min(answer, own)
        return answer

    return listed[0] if len(listed) == 1 else test


def any_of(tests: Iterable[Callable[[Tested], Truth]]) -> Callable[[Tested], Truth]:
    listed = tuple(tests)

    def test(tested: Tested) -> Truth:
        answer = _NO
        for part in listed:
            own = part(tested)
            if own > answer:
                answer = own
        return answer

    return listed[0] if len(listed) == 1 else test


def negation(test: Callable[[Tested], Truth]) -> Callable[[Tested], Truth]:
    return lambda tested: _NEGATIONS[test(tested)]


def pods_that(test: PodTest) -> PeerTest:
    return lambda peer: test(peer.pod) if peer.pod else Truth.NO


def has_certificate(peer: Counterpart) -> Truth:
    return Truth.of(peer.mtls)


def is_plaintext(peer: Counterpart) -> Truth:
    return Truth.of(not peer.mtls)


class RuleEffect(Enum):
    """What a rule does with a connection that it matches."""

    ALLOW = auto()
    DENY = auto()
    ISOLATE = auto()  # deny it because no rule allowed it
    PASS = auto()  # go on to the next tier
    EXEMPT = auto()  # leave the chain with no objection. Unlike an Allow, the user did not grant anything


class Place(NamedTuple):
    """The field that a rule was read from."""

    ref: Ref
    path: FieldPath
    locate: Callable[[FieldPath, str], FileFinding]

    def finding(self, message: str) -> FileFinding:
        return self.locate(self.path, message)


class ForeignRule(Struct, frozen=True, eq=False):
    """One rule of another engine. It matches if its subject, its peers and its ports all do."""

    place: Place
    effect: RuleEffect
    namespace: str | None  # of its subject. None: any
    subject: PodTest = always
    peers: PeerTest = always
    slots: Spans = ALL_SLOTS
    named_ports: tuple[NamedPort, ...] = ()  # it matches these besides `slots`
    direction: Direction = Direction.INGRESS
    # Why it may match less than the fields above say, as in "has the HTTP condition methods". It is always reported.
    doubt: str = ""
    native: bool = False  # it is from one of Kubernetes' own policies, which Watchword goes on enforcing
    # If there are any, it matches only those of its peers that have one of these DNS names. See name_planner.py.
    names: tuple[str, ...] = ()
    learns_names: PodTest = always  # the pods whose look-ups the engine sees. For others, `names` may match nothing

    def learns_names_of(self, pods: Iterable[Candidate]) -> bool:
        return all(self.learns_names(pod) is _YES for pod in pods)


class RuleChain(NamedTuple):
    """Tiers of rules, in which the first match decides. If none matches, the chain allows the connection.

    A connection must be allowed by every chain.
    """

    tiers: Sequence[Sequence[ForeignRule]]
    # The engine merges Kubernetes' own policies with its own, so that its rules can open what those close.
    merges_native: bool = False

    def rules(self) -> list[ForeignRule]:
        return [rule for tier in self.tiers for rule in tier]


class Reading(NamedTuple):
    """What one engine's objects come to."""

    chains: list[RuleChain]
    left_out: list[FileFinding]  # what is inexact, other than the rules that have a doubt
    remarks: list[str]  # what was assumed
