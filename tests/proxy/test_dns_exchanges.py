import gc
import socket
import struct
import tracemalloc
from contextlib import suppress
from ipaddress import ip_address
from types import SimpleNamespace

import dns.message
import dns.name
import dns.rrset
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kernel.reassembly import TcpStream
from proxy.dns.answers import read_answer
from proxy.dns.exchanges import Exchanges
from proxy.dns.journal import Entry, Journal
from proxy.dns.watch import PodWatch
from proxy.sandbox import Sandbox

POD, RESOLVER = (ip_address("fd00::1").packed, 40000), (ip_address("fd00::53").packed, 53)
SYN, ACK = 0x02, 0x10


def packet(source, destination, payload, protocol=socket.IPPROTO_UDP):
    return struct.pack("!B3xHBB", 0x60, len(payload), protocol, 64) + source[0] + destination[0] + payload


def datagram(source, destination, message):
    return struct.pack("!HHH2x", source[1], destination[1], 8 + len(message)) + message


def segment(from_pod, sequence, flags, data=b""):
    source, destination = (POD, RESOLVER) if from_pod else (RESOLVER, POD)
    header = struct.pack("!HHI4xBB6x", source[1], destination[1], sequence, 5 << 4, flags)
    return packet(source, destination, header + data, socket.IPPROTO_TCP)


def exchange(name="a.example."):
    query = dns.message.make_query(name, "A")
    response = dns.message.make_response(query)
    response.answer.append(dns.rrset.from_text(name, 30, "IN", "A", "198.51.100.1"))
    return query, response


def ask(query):
    exchanges = Exchanges(lambda address, _protocol, port: (address.packed, port) == RESOLVER)
    exchanges.add(packet(POD, RESOLVER, datagram(POD, RESOLVER, query.to_wire())), 0, from_pod=True)
    return exchanges


def counts(exchanges, response, now=1, to=POD, from_pod=False):
    return bool(exchanges.add(packet(RESOLVER, to, datagram(RESOLVER, to, response.to_wire())), now, from_pod=from_pod))


def test_an_answer_counts_once_and_only_for_its_own_question():
    query, response = exchange()
    exchanges, (_, to_another) = ask(query), exchange("b.example.")
    to_another.id = query.id
    assert not counts(exchanges, to_another)
    assert not counts(exchanges, response, to=(POD[0], 40001))
    assert not counts(exchanges, response, from_pod=True)
    assert counts(exchanges, response)
    assert not counts(exchanges, response)
    assert not counts(ask(query), response, now=61)


def test_records_that_the_question_brought_along_do_not_count():
    query, response = exchange()
    query.answer = response.answer
    assert not counts(ask(query), response)


def test_the_fragments_of_an_answer_may_come_in_any_order():
    query, response = exchange()
    exchanges, whole = ask(query), datagram(RESOLVER, POD, response.to_wire())
    pieces = [(16, 0, whole[16:]), (0, 1, whole[:16])]
    fragments = (struct.pack("!BxHI", socket.IPPROTO_UDP, at | more, 7) + piece for at, more, piece in pieces)
    found = [exchanges.add(packet(RESOLVER, POD, each, 44), 1, from_pod=False) for each in fragments]
    assert found == [[], [response.to_wire()]]


def test_a_stream_takes_early_and_repeated_segments_across_the_end_of_its_numbers():
    stream = TcpStream((1 << 32) - 3)
    segments = [(1, b"def"), ((1 << 32) - 2, b"abc"), ((1 << 32) - 2, b"abc"), (3, b"fg")]
    assert [stream.add(*each) for each in segments] == [b"", b"abcdef", b"", b"g"]


@pytest.mark.parametrize(("name", "is_read"), [(r"evil\.example.com.", False), ("good.example.com.", True)])
def test_a_label_with_a_dot_in_it_cannot_pass_for_two(name, is_read):
    assert bool(read_answer(exchange(name)[1].to_wire())) is is_read


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([6, 17, 44]), st.binary(max_size=80)), max_size=8))
def test_no_packet_raises_anything_else_than_the_documented_errors(packets):
    exchanges = ask(exchange()[0])
    for from_pod, protocol, rest in packets:
        source, destination = (POD, RESOLVER) if from_pod else (RESOLVER, POD)
        payload = rest if protocol == 44 else struct.pack("!HH", source[1], destination[1]) + rest
        with suppress(ValueError, struct.error):
            assert exchanges.add(packet(source, destination, payload, protocol), 1, from_pod=from_pod) == []


def test_a_journal_that_a_crash_has_cut_short_keeps_its_whole_lines(tmp_path):
    journal, entry = Journal(tmp_path / "names"), Entry("pod", ("a.example",), ["198.51.100.1"], 9.0)
    journal.rewrite([entry])
    journal.append(entry)
    journal.close()
    (tmp_path / "names").write_bytes((tmp_path / "names").read_bytes()[:-9])
    assert list(journal.read()) == [entry]


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(b'["pod",["a.example"],["2001:db8::1%5"],9]', id="a zone"),
        pytest.param(b'["pod",["a.example"],["198.51.100"],9]', id="no address"),
        pytest.param(b'["pod",["a.example"],["198.51.100.1"],1e999]', id="no end"),
        pytest.param(b'["pod",[],[],9,' + b"[" * 100_000, id="deep"),
        pytest.param(b'["\xff\0', id="not text"),
    ],
)
def test_a_damaged_line_of_the_journal_is_skipped(tmp_path, line):
    (tmp_path / "names").write_bytes(line + b'\n["pod",["a.example"],["2001:db8::1:5"],9]\n')
    assert list(Journal(tmp_path / "names").read()) == [Entry("pod", ("a.example",), ["2001:db8::1:5"], 9.0)]


def test_a_journal_that_cannot_be_replaced_leaves_no_draft(tmp_path):
    (tmp_path / "names").mkdir()
    with pytest.raises(IsADirectoryError):
        Journal(tmp_path / "names").rewrite([])
    assert list(tmp_path.iterdir()) == [tmp_path / "names"]


def test_tiny_segments_after_a_gap_take_little_memory():
    stream = TcpStream(0)
    tracemalloc.start()
    try:
        for sequence in range(2, 3000):
            stream.add(sequence, b"x")
        assert tracemalloc.get_traced_memory()[0] < 20_000
    finally:
        tracemalloc.stop()
    assert stream.add(1, b"x").startswith(b"xxx")


@pytest.mark.parametrize("is_another_connection", [False, True])
def test_a_connection_whose_syn_was_hidden_is_not_read_as_the_one_before(is_another_connection):
    def send(from_pod, sequence, flags, data=b""):
        return exchanges.add(segment(from_pod, sequence, flags, data), 1, from_pod=from_pod)

    query, response = exchange()
    exchanges = ask(query)
    send(True, 0, SYN)
    send(False, 500, SYN | ACK)
    send(True, 1, ACK, query.to_wire(prepend_length=True))
    send(False, 400 if is_another_connection else 500, SYN | ACK)
    assert bool(send(False, 501, ACK, response.to_wire(prepend_length=True))) is not is_another_connection


@pytest.mark.parametrize("lost", [0, 2])
def test_a_connection_is_not_read_on_after_the_tap_has_lost_packets(lost):
    """Those may have been another connection's SYNs. The kernel counts them while earlier packets still wait."""

    def answers(packets, lost):
        counts = iter([lost])
        watch.tap = SimpleNamespace(read=lambda: packets, take_lost=lambda: next(counts, 0), is_empty=lambda: False)
        return list(watch.answers(60))

    pod = SimpleNamespace(ref="shop/web", uid="1", service_account="web")
    watch = PodWatch(Sandbox(SimpleNamespace(inode=1), (), pod), lambda *_: True)
    query, response = exchange()
    connection = [
        (segment(True, 0, SYN), False),
        (segment(False, 500, SYN | ACK), True),
        (segment(True, 1, ACK, query.to_wire(prepend_length=True)), False),
        (segment(False, 501, ACK, response.to_wire(prepend_length=True)), True),
    ]
    assert answers(connection, lost) == ([] if lost else [response.to_wire()])
    assert watch.has_recent_loss is bool(lost)
    assert answers(connection, 0) == [response.to_wire()]


def answer_with(*records):
    """Each record is for the name that was asked for, and has a type, a class, a TTL and its data."""
    wire = dns.message.make_response(exchange()[0]).to_wire()
    packed = (struct.pack("!HHHIH", 0xC00C, *fields, len(data)) + data for *fields, data in records)
    return wire[:6] + len(records).to_bytes(2) + wire[8:] + b"".join(packed)


def test_records_of_other_kinds_are_skipped_and_leave_nothing_behind():
    address = ip_address("198.51.100.1")

    def read(record_class):
        unknown = [(kind, record_class, 30, b"") for kind in range(1000, 1200)]
        return read_answer(answer_with(*unknown, (1, 1, 30, address.packed))).addresses

    assert read(100) == [address]
    tracemalloc.start()
    try:
        for record_class in range(101, 111):
            read(record_class)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 20_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("ttl", "counted"), [((1 << 31) - 1, (1 << 31) - 1), (1 << 31, 0)])
def test_a_ttl_with_its_top_bit_set_counts_as_zero(ttl, counted):
    assert read_answer(answer_with((1, 1, ttl, bytes([198, 51, 100, 1])))).ttl == counted
