"""Checking, from the packets that cross a node, that a contender is what it says."""

from collections.abc import Collection, Sequence
from contextlib import closing

from bench.errors import BenchError
from bench.holder import exchange
from bench.layouts import NODES, SERVER_NODE, Port
from bench.nginx import BODY
from bench.proxies import AES_128_GCM, AES_256_GCM, Proxies
from watchword.verify.wire import Tap

_HANDSHAKE_RECORD, _SERVER_HELLO = b"\x16\x03\x03", b"\x02"
_SESSION_ID_OFFSET = 43  # after the record's header, the message's header, the version and the random bytes
_KEY_SHARE = 51
_SUITES = {0x1301: AES_128_GCM, 0x1302: AES_256_GCM}  # which only TLS 1.3 has
_GROUPS = {0x0017: "P-256", 0x001D: "X25519", 0x11EC: "X25519MLKEM768"}


def inspect_wire(proxies: Proxies) -> str:
    """Watch the first request through fresh proxies, and say how it crossed. Both nodes must have tracked it."""
    with closing(Tap(proxies.testbed.lab_of(SERVER_NODE), SERVER_NODE)) as tap:
        with proxies.testbed.connect(proxies.host, Port.HTTP) as sock:
            exchange(sock)
            if untracked := [node for node in NODES if not proxies.testbed.tracked_connections(node)]:
                raise BenchError(f"no connection is tracked on {' or '.join(untracked)}")
        payloads = [packet.payload for packet in tap.packets()]
    return describe(payloads, encrypted=bool(proxies.pids), suites=proxies.cipher_suites)


def describe(payloads: Sequence[bytes], *, encrypted: bool, suites: Collection[str] = (AES_128_GCM,)) -> str:
    """Raises unless the payloads are as expected."""
    readable = any(BODY[:64] in payload for payload in payloads)
    hellos = [each for each in payloads if each.startswith(_HANDSHAKE_RECORD) and each[5:6] == _SERVER_HELLO]
    if (readable, bool(hellos)) != (not encrypted, encrypted):
        raise BenchError(
            f"the wire should carry {'TLS' if encrypted else 'plaintext'}, but the reply was"
            f" {'' if readable else 'not '}readable, and there was {'a' if hellos else 'no'} TLS handshake"
        )
    if not encrypted:
        return "plaintext"
    suite, group = _choices(hellos[-1])
    if _SUITES.get(suite) not in suites:
        raise BenchError(f"the proxies chose the cipher suite {suite:#06x}, and not {' or '.join(suites)}")
    return f"TLS 1.3, {_SUITES[suite]}, {_GROUPS.get(group, f'group {group:#06x}')}"


def _choices(hello: bytes) -> tuple[int, int]:
    """The cipher suite and the key-exchange group of a ServerHello."""

    def number(at: int) -> int:
        return int.from_bytes(hello[at : at + 2])

    suite = _SESSION_ID_OFFSET + 1 + hello[_SESSION_ID_OFFSET]
    extension = suite + 5  # past the suite, the compression method and the extensions' length
    while extension < len(hello) and number(extension) != _KEY_SHARE:
        extension += 4 + number(extension + 2)
    return number(suite), number(extension + 4)
