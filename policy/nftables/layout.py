"""A description of the node's tables: every chain and set, but not the elements of the member sets."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from policy.nftables import syntax
from policy.nftables.members import AddressClass, Criterion, MemberSet
from policy.nftables.syntax import Family

TABLE = "inet watchword"
BRIDGE_TABLE = "bridge watchword"
NETDEV_TABLE = "netdev watchword"  # in place of BRIDGE_TABLE, on a kernel that has no bridge family
NODE_TABLES = (TABLE, BRIDGE_TABLE, NETDEV_TABLE)

_REFERENCE = re.compile(r"(?:goto|jump) (\w+)|@(\w+)")


class QualifiedName(NamedTuple):
    """The name of a chain or set together with its table, as nftables commands write it."""

    table: str
    name: str

    def __str__(self) -> str:
        return f"{self.table} {self.name}"

    def plus(self, suffix: str) -> "QualifiedName":
        return QualifiedName(self.table, self.name + suffix)


def unqualified(sets: Mapping[QualifiedName, Sequence[str]]) -> dict[str, Sequence[str]]:
    """The elements of one table's sets, by the sets' names without the table."""
    return {name.name: elements for name, elements in sets.items()}


class Chain(NamedTuple):
    """The rules of one chain."""

    rules: tuple[str, ...]
    hook: str | None = None  # a base chain's hook and priority, such as "forward priority -2"
    type: str = "filter"


# Most chains and sets of a pod table are the same in every pod, and need to be in memory only once.
_shared_chain = functools.lru_cache(maxsize=1024)(Chain)
_shared_name = functools.lru_cache(maxsize=4096)(QualifiedName)


class StaticSet(NamedTuple):
    """A small set or map whose elements are part of the layout. One that packets fill is declared with none."""

    kind: str  # "set" or "map"
    type: str
    elements: dict[str, str | None]  # a set's values are None
    options: str = ""
    is_lasting: bool = False  # its elements stay when the table is written whole


class Layout:
    """Collects chains and sets as they are built. A method that adds one returns the name that rules use for it."""

    def __init__(self, table: str = TABLE) -> None:
        self.table = table  # for whatever is added with no table of its own
        self.chains: dict[QualifiedName, Chain] = {}
        self.listed: dict[QualifiedName, StaticSet] = {}
        self.members: dict[QualifiedName, MemberSet] = {}
        self.sets_timeouts = True  # whether its rules use the `ct timeout` objects

    @property
    def tables(self) -> set[str]:
        return {name.table for name in self.chains}

    def include(self, other: "Layout") -> None:
        self.chains |= other.chains
        self.listed |= other.listed
        self.members |= other.members

    def in_use(self, *rules: str) -> "Layout":
        """A copy with only the chains and sets that these rules lead to, or by default, that the base chains do."""
        used, pending = Layout(self.table), list(rules)
        if not rules:
            used.chains = {name: chain for name, chain in self.chains.items() if chain.hook}
            pending = [rule for chain in used.chains.values() for rule in chain.rules]
        while pending:
            for chain_name, set_name in _REFERENCE.findall(pending.pop()):
                name = _shared_name(self.table, chain_name or set_name)
                if chain_name and name in self.chains and name not in used.chains:
                    used.chains[name] = self.chains[name]
                    pending += self.chains[name].rules
                elif set_name and name in self.members:
                    used.members[name] = self.members[name]
                elif set_name and name in self.listed:
                    used.listed[name] = self.listed[name]
        return used

    def with_members_renamed(self, suffix: str) -> "Layout":
        """A copy in which the name of each member set has this suffix, in the rules too."""

        def renamed(reference: re.Match[str]) -> str:
            return reference[0] + suffix if QualifiedName(TABLE, reference[1]) in self.members else reference[0]

        other = Layout()
        other.listed, other.sets_timeouts = self.listed, self.sets_timeouts
        other.members = {name.plus(suffix): members for name, members in self.members.items()}
        for name, chain in self.chains.items():
            other.chains[name] = Chain(tuple(re.sub(r"@(\w+)", renamed, rule) for rule in chain.rules), chain.hook)
        return other

    def chain(self, purpose: str, rules: Iterable[str]) -> str:
        """Add a chain that is named for its content. Replicas thus share it, and it is never edited, only replaced."""
        rules = tuple(rules)
        return self.fixed_chain(f"{purpose}_{syntax.digest(rules)}", rules)

    def fixed_chain(self, name: str, rules: Iterable[str], hook: str | None = None, table: str = "") -> str:
        """Add a chain that keeps its name when its rules change, so that the chains that lead to it need not change."""
        self.chains[QualifiedName(table or self.table, name)] = _shared_chain(tuple(rules), hook)
        return name

    def route_chain(self, name: str, rules: Iterable[str], hook: str) -> None:
        """Add a base chain after which a packet is routed again if its mark has changed."""
        self.chains[QualifiedName(self.table, name)] = _shared_chain(tuple(rules), hook, "route")

    def set_of(self, family: Family, criterion: Criterion) -> str:
        """Add a member set. It is named for its criterion, so rules with the same peers share it."""
        if isinstance(criterion, AddressClass):
            name = f"{criterion.value}{family.version}"
        else:
            name = f"peers{family.version}_{syntax.digest(criterion)}"
        self.members[QualifiedName(self.table, name)] = MemberSet(family, criterion)
        return f"@{name}"

    def static_set(self, name: str, element_type: str, elements: Iterable[str], table: str = "") -> str:
        self.listed[QualifiedName(table or self.table, name)] = StaticSet("set", element_type, dict.fromkeys(elements))
        return f"@{name}"

    def dynamic_set(self, name: str, element_type: str, seconds: int) -> str:
        """Add a set that packets fill, and whose elements expire after `seconds`."""
        self.listed[QualifiedName(self.table, name)] = StaticSet(
            "set", element_type, {}, f"flags dynamic; timeout {seconds}s;"
        )
        return f"@{name}"

    def lasting_set(self, name: str, element_type: str, seconds: int, size: int) -> str:
        """Add a set that the agent fills outside the layout, and whose elements stay until they expire."""
        self.listed[QualifiedName(self.table, name)] = StaticSet(
            "set", element_type, {}, f"timeout {seconds}s; size {size};", is_lasting=True
        )
        return f"@{name}"

    def verdict_map(self, name: str, key_type: str, verdicts: dict[str, str]) -> str:
        self.listed[QualifiedName(self.table, name)] = StaticSet("map", f"{key_type} : verdict", dict(verdicts))
        return f"@{name}"
