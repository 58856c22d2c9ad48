"""Which flows a sweep cuts. The kernel is left out: tests/lab shows what a cut does."""

import errno
import socket
from ipaddress import ip_address
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from structlog.testing import capture_logs

from kernel import nftables
from kernel.conntrack import ConntrackEntry, TcpState
from kernel.inet import FourTuple
from policy.events import Change
from policy.nftables.hooks import CUT_LABEL
from proxy.node_context import NodeContext
from proxy.unproxied import cut, cut_batch
from proxy.unproxied.cut import CutScope, FlowCutter
from tests import manifests as m

CLIENT, SERVER = ip_address("10.244.2.5"), ip_address("10.244.1.5")


@pytest.fixture
def kernel(monkeypatch):
    """Records what is done. The server's socket is `kernel.socket`, and cannot be destroyed."""

    def record(action):
        def act(*arguments):
            if action == "block" and kernel.block_error:
                raise OSError(kernel.block_error, "refused")
            kernel.done.append(action)

        return act

    kernel = SimpleNamespace(done=[], socket=None, block_error=None)
    conntrack = Mock(label_or_delete=record("label"), delete=record("delete"))
    sockets = SimpleNamespace(find=lambda ends: kernel.socket, try_destroy=lambda found: False)
    monkeypatch.setattr(cut, "Conntrack", lambda: conntrack)
    monkeypatch.setattr(nftables, "fill", record("block"))
    monkeypatch.setattr(cut_batch, "local_ends", lambda entry, namespaces: [(sockets, entry.reply)])
    return kernel


def node_with(*documents):
    pods = m.pod("shop/client", "there", str(CLIENT)), m.pod("shop/db", "here", str(SERVER))
    return NodeContext(m.cluster_of(*documents, *pods), "here", observing=False, is_stale=lambda: False)


def entry_in(state):
    ends = FourTuple(CLIENT, 40000, SERVER, 5432)
    return ConntrackEntry(socket.IPPROTO_TCP, ends, ends.reversed(), state, 0, 0, b"")


@pytest.mark.parametrize("state", [TcpState.ESTABLISHED, TcpState.CLOSED])
@pytest.mark.parametrize("was_proven", [True, False])
def test_plaintext_that_bypassed_capture_is_cut_even_if_capture_is_proven_before_the_sweep(kernel, was_proven, state):
    context, kernel.socket = node_with(m.namespace("shop", "audit")), Mock()
    cutter = FlowCutter(context)
    context.unproven = frozenset(() if was_proven else [SERVER])
    scope = cutter.take_scope(Change(addresses={SERVER}))
    context.unproven = frozenset()
    cutter.cut_among(scope, (), (), [entry_in(state)])
    assert kernel.done == ([] if was_proven else ["label", "block"])


def test_a_vacated_addresss_entry_stays_until_its_connection_is_blocked_or_never_can_be(kernel):
    def sweep(block_error):
        kernel.done, kernel.block_error = [], block_error
        FlowCutter(node_with()).cut_among(CutScope({CLIENT}, {CLIENT}), (), (), [entry_in(TcpState.ESTABLISHED)])
        return kernel.done

    kernel.socket = Mock()
    with pytest.raises(OSError, match="refused"):
        sweep(errno.ENOMEM)
    assert kernel.done == []
    assert sweep(None) == ["block", "delete"]
    with capture_logs() as lines:
        assert sweep(errno.ENFILE) == ["delete"]
    assert [line["event"] for line in lines] == ["connections not blocked"]


@pytest.mark.parametrize(
    ("state", "labels", "is_captured", "block_error", "done"),
    [
        (TcpState.ESTABLISHED, 0, False, None, ["label", "block"]),
        (TcpState.ESTABLISHED, 1 << CUT_LABEL, False, None, ["block"]),
        (TcpState.ESTABLISHED, 0, True, None, ["label"]),
        (TcpState.SYN_RECEIVED, 0, False, None, ["label"]),
        (TcpState.CLOSED, 0, False, None, ["block", "delete"]),
        (TcpState.CLOSED, 0, False, errno.ENFILE, ["label"]),
        (TcpState.CLOSED, 0, True, None, []),
        (TcpState.TIME_WAIT, 0, False, None, []),
    ],
)
def test_which_denied_connections_with_no_socket_are_blocked(kernel, state, labels, is_captured, block_error, done):
    context, kernel.block_error = node_with(m.network_policy("shop/in", "db", ingress=[])), block_error
    context.captured = frozenset([SERVER] if is_captured else [])
    FlowCutter(context).cut_among(CutScope({SERVER}), (), (), [entry_in(state)._replace(labels=labels)])
    assert kernel.done == done
