"""Damaging what a certificate or a request says, and signing it again, so that it gets past the signature check."""

import copy

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import strategies as st

_BIT_STRING, _OCTET_STRING, _SEQUENCE, _CONSTRUCTED = 0x03, 0x04, 0x30, 0x20
_TAGS = st.sampled_from([1, 2, 3, 4, 5, 6, 12, 19, 23, 24, 30, 0x30, 0x31, *range(0x80, 0x89), *range(0xA0, 0xA6)])
# The last bytes of the identifiers of extensions, so that one is read as another.
_EXTENSIONS = st.sampled_from([14, 15, 17, 18, 19, 20, 21, 30, 31, 32, 35, 36, 37, 46, 54])
CHANGES = st.lists(
    st.tuples(
        st.integers(0, 30) | st.integers(0, 0xFFFF),
        st.tuples(st.sampled_from(["remove", "repeat"]), st.none())
        | st.tuples(st.just("tag"), _TAGS)
        | st.tuples(st.just("last byte"), _EXTENSIONS | st.integers(0, 255))
        | st.tuples(st.sampled_from(["replace", "append"]), st.binary(max_size=5)),
    ),
    max_size=3,
)


def resigned(der, changes, key):
    [[_, [signed, algorithm, _]]] = _decode(der)
    for number, (action, value) in changes:
        if not (places := list(_places(signed[1]))):
            break
        siblings, index = places[-1 - number % len(places)]  # small numbers are common, and the extensions come last
        tag, content = siblings[index]
        match action:
            case "remove":
                del siblings[index]
            case "repeat":
                siblings.insert(index, copy.deepcopy(siblings[index]))
            case "tag":
                siblings[index] = [value, content]
            case "last byte":
                siblings[index] = [tag, _encode(content)[:-1] + bytes([value])]
            case _:
                siblings[index] = [tag, (_encode(content) if action == "append" else b"") + value]
    signature = key.sign(_encode([signed]), ec.ECDSA(hashes.SHA256()))
    return _encode([[_SEQUENCE, [signed, algorithm, [_BIT_STRING, b"\0" + signature]]]])


def _places(nodes):
    for index, (_, content) in enumerate(nodes):
        yield nodes, index
        if isinstance(content, list):
            yield from _places(content)


def _decode(data, in_octets=False):
    """Pairs of a tag and its content. An extension's value is DER too, inside an octet string."""
    nodes = []
    while data:
        tag, length, start = data[0], data[1], 2
        if length & 0x80:
            start += length & 0x7F
            length = int.from_bytes(data[2:start])
        content, data = data[start : start + length], data[start + length :]
        nested = tag & _CONSTRUCTED or (tag == _OCTET_STRING and not in_octets)
        nodes.append([tag, _decode(content, in_octets or tag == _OCTET_STRING) if nested else content])
    return nodes


def _encode(nodes):
    if isinstance(nodes, bytes):
        return nodes
    data = b""
    for tag, content in nodes:
        body = _encode(content)
        length = len(body).to_bytes(1 if len(body) < 256 else 2)
        data += bytes([tag] if len(body) < 128 else [tag, 0x80 | len(length)]) + length + body
    return data
