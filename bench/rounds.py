"""Running every contender under every load, in shuffled turns."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.agents import agents
from bench.errors import BenchError
from bench.figures import HAPROXY, HBONE, NO_MESH, WATCHWORD, Samples, completed
from bench.haproxy import haproxy_pair
from bench.layouts import Layout, federated, meshed, unmeshed
from bench.loads import Load
from bench.proxies import Proxies
from bench.testbed import Testbed
from bench.wire import inspect_wire
from bench.ztunnel.contender import capture_pods, ztunnels


class Contender(NamedTuple):
    layout: Layout
    start: Callable[..., AbstractContextManager[Proxies]]  # given a testbed and `cold`, it runs fresh proxies
    prepare: Callable[[Testbed], None] = lambda testbed: None  # once for each testbed


@contextmanager
def _no_proxies(testbed: Testbed, *, cold: bool) -> Iterator[Proxies]:
    yield Proxies(testbed, testbed.host)


CONTENDERS = {
    NO_MESH: Contender(unmeshed, _no_proxies),
    HAPROXY: Contender(unmeshed, haproxy_pair),
    WATCHWORD: Contender(meshed, agents),
    HBONE: Contender(federated, agents),
}


def ztunnel_contender(binary: Path) -> Contender:
    return Contender(unmeshed, partial(ztunnels, binary), capture_pods)


class Outcome(NamedTuple):
    samples: Samples
    facts: dict[str, dict[str, str]]  # by contender


def run_rounds(loads: Sequence[Load], contenders: Mapping[str, Contender], rounds: int, seconds: int) -> Outcome:
    samples: Samples = {}
    facts = {}
    with ExitStack() as stack:
        # The Service has testbeds of its own, so that its pods weigh on no other figure.
        testbeds = {
            (name, with_service): stack.enter_context(Testbed.started(contender.layout, with_service=with_service))
            for with_service in {load.with_service for load in loads}
            for name, contender in contenders.items()
        }
        for (name, _), testbed in testbeds.items():
            contenders[name].prepare(testbed)
        for number, load, name in _turns(loads, list(contenders), rounds):
            turn = f"round {number}, {load.run.__name__.replace('_', ' ')}, {name}"
            testbed = testbeds[name, load.with_service]
            try:
                with contenders[name].start(testbed, cold=load.cold) as proxies:
                    facts[name] = {"wire": inspect_wire(proxies), **proxies.facts}
                    sample = load.run(proxies, seconds)
                testbed.forget_connections()
            except (BenchError, OSError) as error:
                raise BenchError(f"{turn}: {error}") from error
            print(f"{turn}:", *(f"{key}={value:.5g}" for key, value in sample.items() if value), file=sys.stderr)
            for figure, value in sample.items():
                samples.setdefault(figure, {}).setdefault(name, []).append(value)
    return Outcome(completed(samples), facts)


def _turns(loads: Sequence[Load], names: Sequence[str], rounds: int) -> Iterator[tuple[int, Load, str]]:
    """The contenders meet a load one straight after another, so a slow spell of the machine falls on all of them."""
    for number in range(1, rounds + 1):
        for load in (load for load in loads if number <= load.most_rounds):
            yield from ((number, load, name) for name in random.sample(names, len(names)))
