"""Decodes YAML and JSON into values that remember their line numbers.

PyYAML only parses. `_Builder` makes the values from its stream of events, in place of `yaml.safe_load`, because:

- Every key and list item must keep its line, for error messages. See `Mapping` and `Sequence`.
- A repeated key must be reported. PyYAML silently keeps the last value, which could drop a rule from a policy.
- Plain scalars must be read as Kubernetes reads them. For example, 12:30 and 2026-01-01 are strings.
- No tag may construct an object.
- A hostile file must be stopped as soon as it passes a limit, and not once it has been loaded.

The limits apply to a whole file. An alias shares its anchor's value and so costs nothing here, but whoever reads the
document later goes through that value again. So the builder records the size, text length and depth of each anchor, and
charges them to the limits each time that it is used.

JSON goes through the same parser, so that it has line numbers too. `_split_json` first splits a stream of JSON values
into single ones, and rewrites the few things that JSON allows and YAML does not.
"""

import functools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import yaml

from policy.readers.field import FieldPath, quote
from watchword.sources.text import UnreadableError

MAX_NESTING = 64
MAX_VALUES = 2_000_000
MAX_ALIASED_VALUES = 100_000
MAX_REPEATED_CHARACTERS = 8 << 20  # the text that aliases and tags may expand to

_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep"
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml's parser is much faster, but may not be installed
_TAG_PREFIX = "tag:yaml.org,2002:"
_MERGE_KEY = "<<"
# Plain scalars as Kubernetes reads them, which is YAML 1.1 without its base 60 and its timestamps.
_KEYWORDS: dict[str, object] = {
    spelling: value
    for value, words in ((None, ("", "~", "null")), (True, ("true", "yes", "on")), (False, ("false", "no", "off")))
    for word in words
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30}|0x[0-9a-fA-F_]{1,30}|0o?[0-7_]{1,30}|0b[01_]{1,64})")
_FLOAT = re.compile(r"[-+]?([0-9]{1,30}\.[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2})?")
# A JSON surrogate pair. An escaped backslash matches too, so that the text after it is not taken for an escape.
_ESCAPE = re.compile(r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)
# JSON allows these in a string. YAML refuses them, or takes them for the end of a line.
_RAW_IN_JSON = re.compile(r"[\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_SPACE = re.compile(r"\s*")


class Mapping(dict[str, object]):
    """A dict that knows the line of each key. A repeated key keeps its first value."""

    __slots__ = ("lines", "repeats")

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self.repeats: tuple[tuple[str, int], ...] = ()  # each repeated key, with the line of the repetition


class Sequence(list[object]):
    """A list that knows the line of each item."""

    __slots__ = ("lines",)

    def __init__(self) -> None:
        self.lines: list[int] = []


class Document(NamedTuple):
    """A decoded value and the line on which it starts. It may be a whole YAML document, or any part of one."""

    value: object
    line: int

    def child(self, key: str | int) -> "Document | None":
        if isinstance(self.value, Mapping) and isinstance(key, str) and key in self.value.lines:
            return Document(self.value[key], self.value.lines[key])
        if isinstance(self.value, Sequence) and isinstance(key, int):
            return Document(self.value[key], self.value.lines[key])
        return None

    def children(self) -> Iterator[tuple[str | int, "Document"]]:
        if isinstance(self.value, Mapping):
            yield from ((key, Document(self.value[key], line)) for key, line in self.value.lines.items())
        elif isinstance(self.value, Sequence):
            yield from enumerate(map(Document, self.value, self.value.lines))

    def line_of(self, path: FieldPath) -> int:
        """The line of a field. If the field is missing, the line of the nearest enclosing one."""
        child = self.child(path[0]) if path else None
        return child.line_of(path[1:]) if child else self.line

    def repeated_keys(self, path: FieldPath = ()) -> Iterator[tuple[FieldPath, int]]:
        """Yield the path and line of every repeated key, at any depth."""
        if not _has_repeats(self.value):
            return
        if isinstance(self.value, Mapping):
            yield from (((*path, key), line) for key, line in self.value.repeats)
        for key, child in self.children():
            yield from child.repeated_keys((*path, key))


def _has_repeats(value: object) -> bool:
    """Almost no document has any, and this finds that out far faster than a walk that keeps paths and lines."""
    pending = [value]
    while pending:
        value = pending.pop()
        if type(value) is Mapping:
            if value.repeats:
                return True
            pending += value.values()
        elif type(value) is Sequence:
            pending += value
    return False


def parse(text: str) -> Iterator[Document]:
    """Yield the documents that are not empty. Raises UnreadableError at the first that cannot be parsed."""
    # Reaching MAX_VALUES in the builder takes seconds. This estimate rejects most such files at once.
    if text.count("\n") + text.count(",") > MAX_VALUES:
        raise UnreadableError(f"has more than {MAX_VALUES:,} lines and commas; split it")
    json_parts = _split_json(text)
    builder = _Builder(is_json=bool(json_parts))
    for first_line, part in json_parts or [(1, text)]:
        try:
            yield from builder.documents(part, first_line)
        except yaml.MarkedYAMLError as error:
            line = first_line + error.problem_mark.line if error.problem_mark else None
            if "nesting depth" in str(error.problem):  # the scanner reads ahead, and can hit its own limit first
                raise UnreadableError(_TOO_DEEP, line) from None
            raise UnreadableError(f"is not valid YAML or JSON: {error.problem}{_hint(text, line)}", line) from None
        except yaml.reader.ReaderError as error:
            line = first_line + part.encode()[: error.position].count(b"\n")
            raise UnreadableError("holds a control character; remove it", line) from None


def _hint(text: str, line: int | None) -> str:
    """Advice to append to a syntax error, if its line shows one of the common mistakes."""
    if not line:
        return ""
    lines = text.split("\n")
    source = "".join(lines[line - 1 : line])
    if source.startswith("```"):
        return "; remove the Markdown fence"
    if "\u00a0" in "".join(lines[max(line - 2, 0) : line]):  # After a key, the parser notices only on the next line.
        return "; replace the non-breaking space with a plain one"
    if "{{" in source:
        return "; render the template first"
    return "; indent with spaces, not tabs" if source.lstrip(" ").startswith("\t") else ""


def _split_json(text: str) -> list[tuple[int, str]]:
    """Each value of a JSON stream as YAML, with its first line. Empty if the text is not JSON."""
    parts = []
    position, line = 0, 1
    while match := _SPACE.match(text, position):
        start = match.end()
        if start == len(text):
            break
        if text[start] not in "{[":
            return []
        try:
            _, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            return []
        line += text.count("\n", position, start)
        # JSON is YAML, but for its pairs of surrogates and a few raw characters.
        part = _ESCAPE.sub(_join_surrogates, text[start:end])
        parts.append((line, _RAW_IN_JSON.sub(lambda raw: f"\\u{ord(raw[0]):04x}", part)))
        line += text.count("\n", start, end)
        position = end
    return parts


def _join_surrogates(escape: re.Match[str]) -> str:
    if escape[0] == "\\\\":
        return escape[0]
    character = json.loads(f'"{escape[0].lower()}"')
    return f"\\U{ord(character):08x}"


@functools.lru_cache(maxsize=1024)  # the same few words come in object after object
def _plain_scalar(text: str, is_json: bool) -> object:
    """The value of an unquoted scalar."""
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    digits = text.replace("_", "")
    if _INTEGER.fullmatch(text) and _INTEGER.fullmatch(digits):
        return int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 0)
    # In JSON, any other unquoted scalar is a number, even in a form that _FLOAT does not match.
    return float(text) if is_json or _FLOAT.fullmatch(text) else text


class _Anchored(NamedTuple):
    """An anchor's value, and what each alias of it costs."""

    value: object
    size: int  # the number of values in it
    characters: int
    depth: int


class _Builder:
    """Builds the documents of one file from parser events, and enforces the limits."""

    def __init__(self, *, is_json: bool) -> None:
        self._is_json = is_json
        self._events: Iterator[yaml.Event] = iter(())
        self._first_line = 1
        self._anchors: dict[str, _Anchored] = {}
        self._values = 0
        self._aliased_values = 0
        self._characters = 0
        self._repeated_characters = 0
        self._max_depth = 0  # the greatest depth reached within the value that is being built

    def documents(self, text: str, first_line: int) -> Iterator[Document]:
        self._events, self._first_line = iter(_Parser(text).get_event, None), first_line
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._anchors = {}
                if (value := self._value(event, 0)) is not None:
                    yield Document(value, self._line(event))

    def _value(self, event: yaml.Event, depth: int) -> object:
        if type(event) is yaml.ScalarEvent and self._count_if_bare(event, depth):
            return _plain_scalar(event.value, self._is_json) if event.implicit[0] else event.value
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        values_before, max_depth_before, self._max_depth = self._values, self._max_depth, depth
        characters_before = self._characters
        self._count(event, 1, depth)
        # A %TAG directive gives a long prefix a short name, so a tag can repeat text as an alias does.
        self._repeat(event, len(getattr(event, "tag", None) or ""))
        value: object
        if isinstance(event, yaml.ScalarEvent):
            self._characters += len(event.value)
            value = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(depth)
        else:
            value = self._mapping(self._line(event), depth)
        if event.anchor:
            size, characters = self._values - values_before, self._characters - characters_before
            self._anchors[event.anchor] = _Anchored(value, size, characters, self._max_depth - depth)
        self._max_depth = max(self._max_depth, max_depth_before)
        return value

    def _count_if_bare(self, event: yaml.ScalarEvent, depth: int) -> bool:
        """Count a scalar if it has no tag or anchor, and say so. Most events are such, and need no other checks."""
        if event.tag or event.anchor:
            return False
        self._count(event, 1, depth)
        self._characters += len(event.value)
        return True

    def _alias(self, event: yaml.AliasEvent, depth: int) -> object:
        anchored = self._anchors.get(event.anchor or "")
        if anchored is None:
            raise UnreadableError(
                f"no complete anchor {quote(event.anchor)} comes before this alias", self._line(event)
            )
        self._aliased_values += anchored.size
        if self._aliased_values > MAX_ALIASED_VALUES:
            raise UnreadableError(f"aliases expand to more than {MAX_ALIASED_VALUES:,} values", self._line(event))
        self._count(event, anchored.size, depth + anchored.depth)
        self._repeat(event, anchored.characters)
        return anchored.value

    def _repeat(self, event: yaml.Event, characters: int) -> None:
        self._characters += characters
        self._repeated_characters += characters
        if self._repeated_characters > MAX_REPEATED_CHARACTERS:
            message = f"aliases and tags expand to more than {MAX_REPEATED_CHARACTERS >> 20} MiB of text"
            raise UnreadableError(message, self._line(event))

    def _count(self, event: yaml.Event, values: int, depth: int) -> None:
        self._values += values
        if depth > self._max_depth:
            self._max_depth = depth
        if self._values > MAX_VALUES:
            raise UnreadableError(f"holds more than {MAX_VALUES:,} values; split it", self._line(event))
        if depth > MAX_NESTING:
            raise UnreadableError(_TOO_DEEP, self._line(event))

    def _scalar(self, event: yaml.ScalarEvent) -> object:
        text, tag = event.value, event.tag
        if tag and tag != "!" and not tag.startswith(_TAG_PREFIX):
            raise UnreadableError(f"has the tag {quote(tag)}; write the value in quotes", self._line(event))
        if event.implicit[0] or (tag or "").removeprefix(_TAG_PREFIX) in ("int", "bool", "float", "null"):
            return _plain_scalar(text, self._is_json)
        return text

    def _sequence(self, depth: int) -> Sequence:
        sequence = Sequence()
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            sequence.lines.append(self._line(event))
            sequence.append(self._value(event, depth + 1))
        return sequence

    def _mapping(self, line: int, depth: int) -> Mapping:
        mapping = Mapping()
        merged: list[object] = []
        repeats = []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key, key_line = self._key(event, depth), self._line(event)
            value = self._value(next(self._events), depth + 1)
            if key == _MERGE_KEY and isinstance(event, yaml.ScalarEvent) and event.implicit[0]:
                merged += value if isinstance(value, list) else [value]
            elif key in mapping:
                repeats.append((key, key_line))
            else:
                mapping[key], mapping.lines[key] = value, key_line
        for source in merged:
            if not isinstance(source, Mapping):
                raise UnreadableError("merges something that is not a mapping; write <<: *ANCHOR", line)
            # A merge copies its keys, and nested merges copy them again, so each copy counts towards the limit.
            self._count(event, len(source) + len(source.repeats), depth)
            repeats += source.repeats
            for key in source.keys() - mapping.keys():
                mapping[key], mapping.lines[key] = source[key], source.lines[key]
        mapping.repeats = tuple(repeats)
        return mapping

    def _key(self, event: yaml.Event, depth: int) -> str:
        if type(event) is yaml.ScalarEvent and self._count_if_bare(event, depth + 1):
            return event.value
        key = self._value(event, depth + 1)
        if isinstance(event, yaml.ScalarEvent):
            return event.value
        if not isinstance(key, str):
            advice = "if this is a template, render it first"
            raise UnreadableError(f"has {quote(key)} as a key; {advice}", self._line(event))
        return key

    def _line(self, event: yaml.Event) -> int:
        return self._first_line + (event.start_mark.line if event.start_mark else 0)
