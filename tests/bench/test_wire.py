import pytest

from bench.errors import BenchError
from bench.nginx import BODY
from bench.proxies import AES_256_GCM
from bench.wire import describe

# As HAProxy sent it.
SERVER_HELLO = bytes.fromhex(
    "160303007a020000760303b4bd1f212eccd7b1cab04c210e1197c7c148681de19ea2479b3b03da9f1e4cee20ba3ef53e631deacc9eb975b0"
    "b0c227a229ec8374ff468b8eb82baeace70cdb2e130100002e002b0002030400330024001d0020a48d813d4debe5c6df47fe8465bbfe226f"
    "36804ede6b2af1522bc373c1b8b22a"
)
REPLY = b"HTTP/1.1 200 OK\r\n\r\n" + BODY


def test_the_wire_is_described():
    assert describe([SERVER_HELLO], encrypted=True) == "TLS 1.3, TLS_AES_128_GCM_SHA256, X25519"
    assert describe([REPLY], encrypted=False) == "plaintext"


def test_a_contender_may_be_allowed_another_cipher_suite():
    hello = SERVER_HELLO.replace(b"\x13\x01", b"\x13\x02")
    assert describe([hello], encrypted=True, suites=[AES_256_GCM]) == "TLS 1.3, TLS_AES_256_GCM_SHA384, X25519"


@pytest.mark.parametrize(
    ("payloads", "encrypted"),
    [
        ([], True),
        ([], False),
        ([REPLY], True),
        ([SERVER_HELLO], False),
        ([SERVER_HELLO, REPLY], True),
        ([SERVER_HELLO.replace(b"\x13\x01", b"\x13\x02")], True),
    ],
)
def test_a_contender_that_is_not_what_it_says_is_refused(payloads, encrypted):
    with pytest.raises(BenchError):
        describe(payloads, encrypted=encrypted)
