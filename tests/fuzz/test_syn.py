import struct

from hypothesis import strategies as st

from kernel.inet import FourTuple
from proxy.capture.syn import Syn
from tests.fuzz.damage import edited, edits
from tests.fuzz.target import target
from tests.proxy.test_syn import folded_sum, packet

PORTS = st.integers(0, 0xFFFF)


def words(size, most):
    return st.integers(0, most).flatmap(lambda count: st.binary(min_size=size * count, max_size=size * count))


@st.composite
def syns(draw):
    """A packet, its ends, and its TCP header."""
    addresses = st.ip_addresses(v=draw(st.sampled_from((4, 6))))
    ends = FourTuple(draw(addresses), draw(PORTS), draw(addresses), draw(PORTS))
    options, sequence = draw(words(4, 10)), draw(st.integers(0, 0xFFFF_FFFF))
    fields = (ends.source_port, ends.destination_port, sequence, (5 + len(options) // 4) << 4, 2, draw(PORTS))
    tcp = struct.pack("!HHI4xBB2xH2x", *fields) + options
    rest, protocol = tcp + draw(st.binary(max_size=9)), 6
    if ends.source.version == 4:
        options = draw(words(4, 10))
        return bytes([0x45 + len(options) // 4]) + packet(ends, options + rest)[1:], ends, tcp
    for kind, body in draw(st.lists(st.tuples(st.sampled_from((0, 43, 60)), words(8, 2)), max_size=3)):
        rest, protocol = bytes([protocol, len(body) // 8]) + bytes(6) + body + rest, kind
    return packet(ends, rest, protocol), ends, tcp


@target(syns(), edits(st.binary(max_size=3)), examples=150, ends=("whole", "damaged", "refused"))
def test_a_syn_is_refused_or_made_into_a_sound_packet(made, changes):
    data, ends, sent = made
    try:
        syn = Syn.parse(edited(data, changes))
    except ValueError:
        assert changes
        return "refused"

    if syn.ends.source.version == 4:
        start, addresses = (syn.packet[0] & 0xF) * 4, syn.packet[12:20]
        assert struct.unpack_from("!2xH5xB", syn.packet) == (len(syn.packet), 6)
    else:
        start, addresses = 40, syn.packet[8:40]
        assert struct.unpack_from("!4xHB", syn.packet) == (len(syn.packet) - start, 6)
    tcp = syn.packet[start:]
    # What is decided on must be what is sent.
    assert addresses == syn.ends.source.packed + syn.ends.destination.packed
    assert struct.unpack_from("!HHI", tcp) == (syn.ends.source_port, syn.ends.destination_port, syn.sequence)
    assert len(tcp) == (tcp[12] >> 4) * 4 >= 20
    assert folded_sum(addresses + struct.pack("!HH", 6, len(tcp)) + tcp) == 0xFFFF
    assert Syn.parse(syn.packet) == syn
    if changes:
        return "damaged"
    assert (syn.ends, tcp[:16], tcp[18:]) == (ends, sent[:16], sent[18:])
    return "whole"
