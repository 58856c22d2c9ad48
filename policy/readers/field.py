"""A cursor over a decoded document.

Indexing a Field gives the Field for that key, whether or not the key is there. Methods such as `text` and `items` check
the value's type and return it. A bad value does not raise: it is recorded as a Problem and a harmless stand-in is
returned, so that one pass finds every problem. So check `failed` before you trust anything built from the values.

As in the API server, null means absent. A message is written to follow the field's path: "is 0; write a port ...".
"""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from typing import Self, TypeVar

from msgspec import Struct

FieldPath = tuple[str | int, ...]
Choice = TypeVar("Choice")

_PLAIN_KEY = re.compile(r"[\w-]{1,60}")
_MAX_QUOTE_LENGTH = 60
_MAX_SUGGESTIONS = 100  # of what a misspelt key meant, in one document. Each is slow to find


class Problem(Struct, frozen=True):
    """An error in a document, or a warning about it."""

    path: FieldPath
    message: str
    warning: bool = False


def quote(value: object) -> str:
    """A user's value, fit to stand in a one-line message."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    text = json.dumps(value)
    return text if len(text) <= _MAX_QUOTE_LENGTH else text[:_MAX_QUOTE_LENGTH] + "..."


def spell(path: FieldPath) -> str:
    """A path as messages show it, such as spec.ingress[0].from."""
    parts = (f".{key}" if isinstance(key, str) and _PLAIN_KEY.fullmatch(key) else f"[{quote(key)}]" for key in path)
    return "".join(parts).removeprefix(".")


def closest(word: str, candidates: Collection[str], cutoff: float = 0.6) -> str | None:
    """The candidate that a misspelt word most resembles, ignoring case. None if none is as similar as `cutoff`."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    found = difflib.get_close_matches(word[:_MAX_QUOTE_LENGTH].lower(), by_lower_case, 1, cutoff)
    return by_lower_case[found[0]] if found else None


def one_of(words: Collection[str]) -> str:
    """The words as alternatives in a sentence: "a, b or c"."""
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


class Field:
    """One value in a document, with its path. All the fields of a document share one list of `problems`."""

    __slots__ = ("_lenient", "_misspelt", "_parent", "failed", "path", "problems", "value")

    def __init__(self, value: object, path: FieldPath = (), parent: Self | None = None) -> None:
        self.value = value
        self.path = path
        self.problems: list[Problem] = parent.problems if parent else []
        self.failed = False  # there is an error here or below
        self._parent = parent
        self._lenient: bool = parent._lenient if parent else False
        self._misspelt: tuple[str, ...] = ()  # the keys that this mapping's unknown keys were probably meant for

    def __getitem__(self, key: str) -> Self:
        return type(self)(self.value.get(key) if isinstance(self.value, dict) else None, (*self.path, key), self)

    @property
    def present(self) -> bool:
        return self.value is not None

    @property
    def null(self) -> bool:
        """Whether the key is written with no value, as a template leaves it when its list is empty."""
        siblings = self._parent.value if self._parent else None
        return not self.present and isinstance(siblings, dict) and self.path[-1] in siblings

    def error(self, message: str) -> None:
        self.problems.append(Problem(self.path, message, warning=self._lenient))
        if not self._lenient:
            self._fail()

    def leniently(self) -> Self:
        """Turn errors in this field, and below it, into warnings.

        Use it where the API server checks less than the reader does, so that one bad entry does not lose the object.
        """
        self._lenient = True
        return self

    def warn(self, message: str) -> None:
        self.problems.append(Problem(self.path, message, warning=True))

    def required(self, example: str) -> Self:
        """Check that the field is present. `example` completes the advice "write ..."."""
        if not self.present and self._parent:
            # One error is enough where the parent is itself missing or malformed, or holds this field misspelt.
            if isinstance(self._parent.value, dict) and self.path[-1] not in self._parent._misspelt:
                self.error(f"is required; write {example}")
            self._fail()
        return self

    def mapping(self, *known: str) -> Self:
        """Check that this is a mapping if it is present, and that it has no keys but `known`, if any are given."""
        if not isinstance(self.value, dict):
            if self.present:
                self.error(f"is {quote(self.value)}; write a mapping" + (f" with {one_of(known)}" if known else ""))
        elif known:
            for key in self.value:
                if key not in known:
                    meant = closest(key, known) if len(self.problems) < _MAX_SUGGESTIONS else None
                    self._misspelt += (meant,) if meant else ()
                    self[key].error(f"unknown field; write {meant or one_of(known)}")
        return self

    def only_key(self, *keys: str) -> str | None:
        """Which of these keys a mapping has, when it must have exactly one and nothing else."""
        self.mapping(*keys)
        return self.chosen(*keys)

    def chosen(self, *keys: str) -> str | None:
        """Which of these keys a mapping has, when it must have exactly one of them and may have others."""
        found = [key for key in keys if self[key].present]
        if len(found) == 1:
            return found[0]
        if found:
            self.error(f"has both {found[0]} and {found[1]}; write exactly one of them")
        elif not self.failed:
            self.error(f"is empty; write one of {one_of(keys)}")
        return None

    def entries(self) -> dict[str, Self]:
        self.mapping()
        return {key: self[key] for key in self.value} if isinstance(self.value, dict) else {}

    def items(self, *, most: int | None = None, if_empty: str | None = None) -> list[Self]:
        """The entries of a list, up to `most`. With `if_empty`, an empty list is an error, and that is its advice."""
        if not isinstance(self.value, list):
            if self.present:
                self.error(f"is {quote(self.value)}; write a list, each entry after a '-'")
            return []
        if not self.value and if_empty:
            self.error(f"is an empty list; {if_empty}")
        if most is not None and len(self.value) > most:
            self.error(f"has {len(self.value)} entries; write at most {most}")
        items = [type(self)(value, (*self.path, index), self) for index, value in enumerate(self.value)]
        for item in items:
            if not item.present:
                item.error("is an entry with no value; fill it in or remove it")
        return items

    def text(self, default: str = "") -> str:
        if isinstance(self.value, str):
            return self.value
        if self.present:
            scalar = not isinstance(self.value, dict | list)
            self.error(f"is {quote(self.value)}; write text" + (", in quotes" if scalar else ""))
        return default

    def integer(self, least: int, most: int, what: str = "a number") -> int:
        if type(self.value) is int and least <= self.value <= most:
            return self.value
        if self.present:
            unquoted = ", without quotes" if isinstance(self.value, str) and self.value.isdigit() else ""
            self.error(f"is {quote(self.value)}; write {what} from {least} to {most}{unquoted}")
        return least

    def boolean(self) -> bool:
        if self.present and not isinstance(self.value, bool):
            self.error(f"is {quote(self.value)}; write true or false, without quotes")
        return self.value is True

    def choice(self, options: Mapping[str, Choice], default: Choice) -> Choice:
        if isinstance(self.value, str) and self.value in options:
            return options[self.value]
        if self.present:
            self.error(f"is {quote(self.value)}; write {one_of(options)}")
        return default

    def _fail(self) -> None:
        field: Field | None = self
        while field:
            field.failed = True
            field = field._parent
