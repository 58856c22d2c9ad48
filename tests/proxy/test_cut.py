"""Which flows a sweep cuts. The kernel is left out: tests/lab shows what a cut does."""

import socket
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

from kernel.conntrack import ConntrackEntry, TcpState
from kernel.inet import FourTuple
from policy.events import Change
from proxy.node_context import NodeContext
from proxy.unproxied.cut import FlowCutter
from tests import manifests as m

CLIENT, SERVER = ip_address("10.244.2.5"), ip_address("10.244.1.5")


@pytest.mark.parametrize("was_proven", [True, False])
def test_plaintext_that_bypassed_capture_is_cut_even_if_capture_is_proven_before_the_sweep(was_proven):
    cluster = m.cluster_of(
        m.namespace("shop", "audit"), m.pod("shop/client", "there", str(CLIENT)), m.pod("shop/db", "here", str(SERVER))
    )
    context = NodeContext(cluster, "here", observing=False, is_stale=lambda: False)
    cutter, cut, ends = FlowCutter(context), [], FourTuple(CLIENT, 40000, SERVER, 5432)
    cutter._conntrack = SimpleNamespace(label_or_delete=lambda entry, label: cut.append(entry))
    entry = ConntrackEntry(socket.IPPROTO_TCP, ends, ends.reversed(), TcpState.ESTABLISHED, 0, 0, b"")

    context.unproven = frozenset(() if was_proven else [SERVER])
    scope = cutter.take_scope(Change(addresses={SERVER}))
    context.unproven = frozenset()
    cutter.cut_among(scope, (), (), [entry])
    assert cut == ([] if was_proven else [entry])
