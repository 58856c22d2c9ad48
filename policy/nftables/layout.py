"""The chains and sets of the node's tables, apart from the elements that follow the cluster."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from policy.nftables import syntax
from policy.nftables.members import Criterion, Members, Standing
from policy.nftables.syntax import Family

TABLE = "inet watchword"
BRIDGE_TABLE = "bridge watchword"


class Name(NamedTuple):
    table: str
    name: str

    def __str__(self) -> str:
        return f"{self.table} {self.name}"

    def plus(self, suffix: str) -> "Name":
        return Name(self.table, self.name + suffix)


class Chain(NamedTuple):
    rules: tuple[str, ...]
    hook: str | None = None


class Listed(NamedTuple):
    """A small set or map whose elements are given outright. A set's values are None."""

    kind: str
    type: str
    elements: dict[str, str | None]
    options: str = ""


class Layout:
    def __init__(self) -> None:
        self.chains: dict[Name, Chain] = {}
        self.listed: dict[Name, Listed] = {}
        self.members: dict[Name, Members] = {}

    @property
    def tables(self) -> set[str]:
        return {name.table for name in self.chains}

    def include(self, other: "Layout") -> None:
        self.chains |= other.chains
        self.listed |= other.listed
        self.members |= other.members

    def with_members_renamed(self, suffix: str) -> "Layout":
        """The same in effect, with the suffix on the name of each set that follows the cluster."""

        def renamed(reference: re.Match[str]) -> str:
            return reference[0] + suffix if Name(TABLE, reference[1]) in self.members else reference[0]

        other = Layout()
        other.listed = self.listed
        other.members = {name.plus(suffix): members for name, members in self.members.items()}
        for name, chain in self.chains.items():
            other.chains[name] = Chain(tuple(re.sub(r"@(\w+)", renamed, rule) for rule in chain.rules), chain.hook)
        return other

    def chain(self, purpose: str, rules: Iterable[str]) -> str:
        """A chain named for its content: replicas share it, and it is never edited, only replaced."""
        rules = tuple(rules)
        return self.fixed_chain(f"{purpose}_{syntax.digest(rules)}", rules)

    def fixed_chain(self, name: str, rules: Iterable[str], hook: str | None = None, table: str = TABLE) -> str:
        """A chain that keeps its name when its rules change, so that those which call it need not change."""
        self.chains[Name(table, name)] = Chain(tuple(rules), hook)
        return name

    def set_of(self, family: Family, criterion: Criterion) -> str:
        if isinstance(criterion, Standing):
            name = f"{criterion.value}{family.version}"
        else:
            name = f"peers{family.version}_{syntax.digest(criterion)}"
        self.members[Name(TABLE, name)] = Members(family, criterion)
        return f"@{name}"

    def listed_set(self, name: str, element_type: str, elements: Iterable[str], table: str = TABLE) -> str:
        self.listed[Name(table, name)] = Listed("set", element_type, dict.fromkeys(elements))
        return f"@{name}"

    def dynamic_set(self, name: str, element_type: str, seconds: int) -> str:
        """One that packets fill, and whose elements expire."""
        self.listed[Name(TABLE, name)] = Listed("set", element_type, {}, f"flags dynamic; timeout {seconds}s;")
        return f"@{name}"

    def verdict_map(self, name: str, key_type: str, verdicts: dict[str, str]) -> str:
        self.listed[Name(TABLE, name)] = Listed("map", f"{key_type} : verdict", dict(verdicts))
        return f"@{name}"
