"""Running every contender under every load, in shuffled turns."""

import random
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from bench.agents import agents, federated_agents
from bench.errors import BenchError
from bench.figures import HAPROXY, HBONE, NO_MESH, WATCHWORD, Samples, completed
from bench.haproxy import haproxy_pair
from bench.layouts import federated, meshed, unmeshed
from bench.loads import Load
from bench.proxies import Proxies
from bench.testbed import SERVER_ADDRESS, Testbed
from bench.wire import inspect_wire


@contextmanager
def _no_proxies(testbed: Testbed, *, cold: bool) -> Iterator[Proxies]:
    yield Proxies(testbed, SERVER_ADDRESS)


CONTENDERS = {NO_MESH: _no_proxies, HAPROXY: haproxy_pair, WATCHWORD: agents, HBONE: federated_agents}
_LAYOUTS = {NO_MESH: unmeshed, HAPROXY: unmeshed, WATCHWORD: meshed, HBONE: federated}


class Outcome(NamedTuple):
    samples: Samples
    facts: dict[str, dict[str, str]]  # by contender


def run_rounds(loads: Sequence[Load], contenders: Collection[str], rounds: int, seconds: int) -> Outcome:
    samples: Samples = {}
    facts = {}
    with ExitStack() as stack:
        testbeds = {name: stack.enter_context(Testbed.started(_LAYOUTS[name])) for name in contenders}
        for number, load, name in _turns(loads, contenders, rounds):
            turn = f"round {number}, {load.run.__name__.replace('_', ' ')}, {name}"
            try:
                with CONTENDERS[name](testbeds[name], cold=load.cold) as proxies:
                    facts[name] = {"wire": inspect_wire(proxies), **proxies.facts}
                    sample = load.run(proxies, seconds)
            except (BenchError, OSError) as error:
                raise BenchError(f"{turn}: {error}") from error
            print(f"{turn}:", *(f"{key}={value:.5g}" for key, value in sample.items() if value), file=sys.stderr)
            for figure, value in sample.items():
                samples.setdefault(figure, {}).setdefault(name, []).append(value)
    return Outcome(completed(samples), facts)


def _turns(loads: Sequence[Load], contenders: Collection[str], rounds: int) -> Iterator[tuple[int, Load, str]]:
    """The contenders meet a load one straight after another, so a slow spell of the machine falls on all of them."""
    for number in range(1, rounds + 1):
        for load in (each for each in loads if number <= each.most_rounds):
            names = [name for name in contenders if name != NO_MESH or not load.needs_proxies]
            yield from ((number, load, name) for name in random.sample(names, len(names)))
