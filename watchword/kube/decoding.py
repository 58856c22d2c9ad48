"""Decoding the API server's JSON, parts of which any tenant may have written."""

import functools
import re
from typing import Any, TypeVar

import msgspec

Value = TypeVar("Value")

# Far deeper than any field that is read.
_DEEPEST = 64
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')

_decoder: Any = functools.cache(msgspec.json.Decoder)


def decode(data: bytes | msgspec.Raw, shape: type[Value]) -> Value:
    """The server stores nesting up to 10,000 deep, as in managedFields. That is too deep even to skip over."""
    decoder: msgspec.json.Decoder[Value] = _decoder(shape)
    try:
        return decoder.decode(data)
    except RecursionError:
        return decoder.decode(_prune(bytes(data)))


def _prune(data: bytes) -> bytes:
    kept, start, depth = [], 0, 0
    for token in _TOKEN.finditer(data):
        if token[0] in (b"[", b"{"):
            depth += 1
            if depth == _DEEPEST:
                kept += [data[start : token.start()], b"null"]
        elif token[0] in (b"]", b"}"):
            if depth == _DEEPEST:
                start = token.end()
            depth -= 1
    return b"".join([*kept, data[start:]])
