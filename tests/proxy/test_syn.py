import random
import struct
from ipaddress import ip_address

import pytest

from kernel.inet import FourTuple
from proxy.capture.syn import Syn

TCP = struct.pack("!HHIIBBHHH", 40000, 80, 1234, 0, 6 << 4, 2, 65535, 0xBEEF, 0) + bytes.fromhex("020405b4")
V4 = FourTuple(ip_address("10.0.0.1"), 40000, ip_address("10.0.0.2"), 80)
V6 = FourTuple(ip_address("fd00::1"), 40000, ip_address("fd00::2"), 80)


def packet(ends, rest, protocol=6):
    addresses = ends.source.packed + ends.destination.packed
    if ends.source.version == 4:
        return struct.pack("!BxH4xBBH", 0x45, 20 + len(rest), 64, protocol, 0) + addresses + rest
    return struct.pack("!B3xHBB", 0x60, len(rest), protocol, 64) + addresses + rest


def folded_sum(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return total


@pytest.mark.parametrize("ends", [V4, V6])
def test_data_is_left_off_and_the_checksum_is_completed(ends):
    syn = Syn.parse(packet(ends, TCP + b"fast open"))
    segment = syn.packet[-len(TCP) :]
    assert (syn.ends, syn.sequence) == (ends, 1234)
    assert syn.packet == packet(ends, segment)
    assert (
        folded_sum(ends.source.packed + ends.destination.packed + struct.pack("!HH", 6, len(TCP)) + segment) == 0xFFFF
    )


def test_ipv6_extension_headers_are_left_off():
    options = bytes([6, 0, 1, 4, 0, 0, 0, 0])
    assert Syn.parse(packet(V6, options + TCP, protocol=60)) == Syn.parse(packet(V6, TCP))


@pytest.mark.parametrize("ends", [V4, V6])
def test_what_is_truncated_or_not_tcp_is_refused(ends):
    whole = packet(ends, TCP)
    for bad in (packet(ends, TCP, protocol=17), *(whole[:length] for length in range(len(whole)))):
        with pytest.raises(ValueError, match="the packet"):
            Syn.parse(bad)


def test_damaged_packets_are_parsed_or_refused_and_nothing_else():
    rng, outcomes = random.Random(1), set()
    for _ in range(5000):
        data = bytearray(packet(rng.choice((V4, V6)), TCP + bytes(40)))
        for _ in range(3):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            outcomes.add(type(Syn.parse(bytes(data))))
        except ValueError:
            outcomes.add(None)
    assert outcomes == {Syn, None}
