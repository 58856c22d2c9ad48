"""As much of Protocol Buffers as ztunnel's two small protocols need: fields that hold strings or messages."""

from bench.errors import BenchError

_LENGTH_DELIMITED = 2


def field(number: int, value: bytes | str = b"") -> bytes:
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(len(data)) + data


def leading_field(message: bytes, number: int) -> bytes:
    """The value of the field that the message starts with. Raises unless that has this number, and is whole."""
    tag = _varint(number << 3 | _LENGTH_DELIMITED)
    rest, length = message[len(tag) :], 0
    if message.startswith(tag):
        for position, byte in enumerate(rest):
            length |= (byte & 0x7F) << 7 * position
            if byte < 0x80:
                value = rest[position + 1 :][:length]
                if len(value) == length:
                    return value
                break
    raise BenchError(f"ztunnel sent a message that does not start with field {number}: {message[:100]!r}")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
