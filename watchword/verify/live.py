"""Verifies a case with real packets, in a lab.

Each expectation gets a probe: a client sends a unique token to a server, which echoes it. Three things are checked:

- The verdict: whether the token comes back, and the server saw the client's true address. An overlay masquerades all
  but the traffic between pods, so there any address of the client's node will do for the rest.
- For a denial, whether it is refused or silent, as the policies say that it should be.
- For an allowed flow, whether it is encrypted. Every node's packets are captured. A flow counts as mTLS only if its
  token never appears in them, and TLS records between its ends do.

A silent denial can only be shown by waiting. So the probes that should meet silence start first, all together, and are
left running while the others are sent.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

import trio

from policy.addresses import Address
from policy.cluster import Cluster
from policy.decide import Decision, is_refused
from policy.flow import Flow
from policy.objects import Node
from policy.ports import Protocol
from proxy.limits import OWNER_WAIT
from watchword.errors import WatchwordError
from watchword.lab.client import Lab
from watchword.lab.overlay import overlay_addresses
from watchword.lab.protocol import Datapath
from watchword.verify.case import Case, Result, describe, verify_offline
from watchword.verify.expectations import Expectation
from watchword.verify.probes import TOKEN_PREFIX, LiveProbe, LiveProber, Seen
from watchword.verify.wire import Tap

# Keeps a batch's sockets within the usual limit of 1,024 descriptors.
_BATCH_SIZE = 300
_MAX_CONCURRENT_PROBES = 32
_ANSWER_TIMEOUT = 15.0
# A probe counts as silent only after one retransmission of its SYN. It must also outlast every probe that is answered,
# which shows that the lab was not merely slow.
_MIN_SILENCE, _SILENCE_AFTER_LAST_ANSWER = 1.2, 0.2
_TOKEN = re.compile(TOKEN_PREFIX + rb"[0-9a-f]{8}")


def verify_live(lab: Lab, case: Case, advance: Callable[[], None] = lambda: None) -> list[Result]:
    """Apply a case to the lab, and probe its expectations. Those that cannot be probed are checked offline."""
    lab.apply([manifest.document for manifest in case.manifests])
    live = [expectation for expectation in case.expectations if expectation.can_be_probed]
    offline = [expectation for expectation in case.expectations if not expectation.can_be_probed]
    results = probe(lab, case.cluster, live, advance) + verify_offline(case._replace(expectations=offline))
    return sorted(results, key=lambda result: result.expectation.line)


def probe(
    lab: Lab, cluster: Cluster, expectations: Sequence[Expectation], advance: Callable[[], None] = lambda: None
) -> list[Result]:
    """Probe a lab that runs this cluster. `advance` is called once for each expectation."""
    results = []
    for start in range(0, len(expectations), _BATCH_SIZE):
        try:
            results += trio.run(_probe_batch, lab, cluster, expectations[start : start + _BATCH_SIZE], advance)
        except BaseExceptionGroup as group:
            first = _first_leaf(group)
            if isinstance(first, WatchwordError | KeyboardInterrupt):
                raise first from None
            raise
    return results


async def _probe_batch(
    lab: Lab, cluster: Cluster, expectations: Sequence[Expectation], advance: Callable[[], None]
) -> list[Result]:
    decisions = [expectation.decision(cluster) for expectation in expectations]
    with ExitStack() as stack:
        wire = _Wire([stack.enter_context(closing(Tap(lab, node.ref.name))) for node in cluster.every(Node)])
        async with trio.open_nursery() as nursery:
            prober = LiveProber(lab, nursery, stack)
            probes = [await prober.prepare(expectation.flow) for expectation in expectations]
            if lab.describe().datapath is Datapath.OVERLAY:
                for sent in probes:
                    sent.true_clients.update(_masquerade_addresses(cluster, sent.flow))
            for tap in wire.taps:
                nursery.start_soon(wire.watch, tap)
            silent = [
                sent
                for sent, decision in zip(probes, decisions, strict=True)
                if _predicted(decision, sent.flow) is Seen.SILENT
            ]
            await _send_all(prober, silent, [sent for sent in probes if sent not in silent], advance)
            nursery.cancel_scope.cancel()
        wire.finish()
    rows = zip(expectations, decisions, probes, strict=True)
    return [_result(expectation, decision, sent, wire) for expectation, decision, sent in rows]


async def _send_all(
    prober: LiveProber, silent: list[LiveProbe], answered: list[LiveProbe], advance: Callable[[], None]
) -> None:
    """Send every probe. Whether it is predicted to be silent or answered sets only its timeout, never its result."""
    limiter = trio.CapacityLimiter(_MAX_CONCURRENT_PROBES)

    async def send(live_probe: LiveProbe) -> None:
        async with limiter:
            with trio.move_on_after(_ANSWER_TIMEOUT):
                await prober.send(live_probe)
        advance()

    async with trio.open_nursery() as listening:
        for live_probe in silent:
            listening.start_soon(prober.send, live_probe)
        await trio.lowlevel.checkpoint()  # let them open their sockets, which takes a while, before the clock starts
        # An agent holds the SYN for a while if an address in the pod networks has no known owner, so wait longer then.
        unowned = any(sent.flow.source.unowned or sent.flow.destination.unowned for sent in silent)
        quiet_until = trio.current_time() + _MIN_SILENCE + (OWNER_WAIT if unowned else 0)
        async with trio.open_nursery() as nursery:
            for live_probe in answered:
                nursery.start_soon(send, live_probe)
        listening.cancel_scope.deadline = max(quiet_until, trio.current_time() + _SILENCE_AFTER_LAST_ANSWER)
    for _ in silent:
        advance()


class _Wire:
    """What the nodes' packet captures have shown: the tokens in plaintext, and the flows with TLS records."""

    def __init__(self, taps: list[Tap]) -> None:
        self.taps = taps
        self._plaintext_tokens: set[bytes] = set()
        self._tls_flows: set[tuple[Address, Address, int]] = set()

    async def watch(self, tap: Tap) -> None:
        while True:
            await trio.lowlevel.wait_readable(tap)
            self._read(tap)

    def finish(self) -> None:
        for tap in self.taps:
            self._read(tap)
            missed = tap.missed()
            if missed:
                raise WatchwordError(
                    f"the capture missed {missed} packets, so it proves nothing; raise net.core.rmem_max"
                )

    def shows_mtls(self, sent: LiveProbe) -> bool | None:
        """Whether a probe was encrypted. None if the captures showed neither its token nor TLS."""
        flow = sent.flow
        if sent.token in self._plaintext_tokens or flow.protocol is Protocol.SCTP or not _crosses_a_node(flow):
            return False
        return (flow.source.address, flow.destination.address, flow.port) in self._tls_flows or None

    def _read(self, tap: Tap) -> None:
        for packet in tap.packets():
            self._plaintext_tokens.update(_TOKEN.findall(packet.payload))
            if packet.is_tls:
                self._tls_flows.add((packet.source, packet.destination, packet.port))


def _result(expected: Expectation, decision: Decision, sent: LiveProbe, wire: _Wire) -> Result:
    flow = expected.flow
    if sent.seen is Seen.ALLOWED:
        mtls = wire.shows_mtls(sent)
        found = "allow, but not seen on the wire" if mtls is None else describe(True, mtls)
        wanted = flow.mtls if expected.mtls is None else expected.mtls
        return Result(expected, decision, found, expected.allowed and mtls == wanted)
    predicted = _predicted(decision, flow)
    found = sent.seen.value
    if sent.seen is not predicted and not expected.allowed:
        found += f" (the policies say: {predicted})"
    return Result(expected, decision, found, not expected.allowed and sent.seen is predicted)


def _predicted(decision: Decision, flow: Flow) -> Seen:
    if decision.allowed:
        return Seen.ALLOWED
    direction, denial = decision.decisive
    return Seen.REFUSED if is_refused(denial, flow, direction) else Seen.SILENT


def _masquerade_addresses(cluster: Cluster, flow: Flow) -> list[Address]:
    """The addresses that an overlay may put in place of the client's."""
    source = flow.source
    node = cluster.get(Node, "", source.pod.node) if source.pod else source.node
    if node is None or (source.pod and flow.destination.pod):
        return []
    return [*node.addresses, *overlay_addresses(node)]


def _crosses_a_node(flow: Flow) -> bool:
    ends = (flow.source, flow.destination)
    to_itself = flow.source.address == flow.destination.address or flow.source.has_owner_of(flow.destination)
    return not to_itself and any(end.pod or end.node for end in ends)


def _first_leaf(error: BaseException) -> BaseException:
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
