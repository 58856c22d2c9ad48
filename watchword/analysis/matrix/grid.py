"""Evaluates every pair of ends, and holds the results in blocks.

A cluster with a few thousand workloads has millions of pairs, but most of them have the same result. A Block says that
each of its sources has the same value toward each of its destinations, so a few blocks describe the whole grid.

`evaluate_pairs` makes the blocks. It groups the ends whose EndpointClasses are the same. For each group of receivers,
senders.py finds the few senders that need trying, and those that get the same verdicts go into one block. The caller
supplies the function that turns verdicts into a result: `connections.allowed` for one state of the cluster, or
`changes.changed` for two. Pairs with an empty result are left out, and so are pairs of which neither end is a workload.
A DNS name is paired only with its `clients`.

Output shows only a part of each result, such as its ports without the rules that allow them. `regroup` maps each result
to what is shown, and merges the blocks that have become equal. A pair is in one block before that, but may be in
several afterwards, one for each row that it has.

An end can be among both the sources and the destinations of a block. For a workload with replicas, that pair means
connections between the replicas. For a single pod it means nothing, and `count_pairs` does not count it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from watchword.analysis.matrix.ends import EndKind, EndpointClasses, MatrixEnd
from watchword.analysis.matrix.evaluator import PortVerdicts
from watchword.analysis.matrix.ports import PortSet
from watchword.analysis.matrix.senders import Alike, SenderIndex
from watchword.progress import with_progress

Value = TypeVar("Value", bound=Hashable)
Other = TypeVar("Other", bound=Hashable)

# The verdicts between two ends in one state of the cluster. For each IP version that they share, it has the version,
# the sender's egress and the receiver's ingress. It is empty if the state lacks either end.
BothDirections = tuple[tuple[int, PortVerdicts, PortVerdicts], ...]


class Block(NamedTuple, Generic[Value]):
    """A value that holds from each of the sources to each of the destinations."""

    sources: frozenset[MatrixEnd]
    destinations: frozenset[MatrixEnd]
    value: Value


class PortResult(NamedTuple, Generic[Value]):
    """Something that holds for some of the ports between two ends."""

    about: Value
    ports: PortSet
    version: int | None  # None: for every IP version that the ends share


PairResult = tuple[PortResult[Value], ...]


def evaluate_pairs(
    sources: Iterable[MatrixEnd], destinations: Iterable[MatrixEnd], link: Callable[..., PairResult[Value]]
) -> Iterator[Block[PairResult[Value]]]:
    """Yield each pair that has a result, in exactly one block.

    `link` computes the result. It gets the pair's BothDirections in each state of the cluster, one argument for each.
    """
    senders, receivers = _classes(end for end in sources if end.kind is not EndKind.NAME), _classes(destinations)
    result_of, index = cache(link), SenderIndex(senders, receivers)
    for receiver, alike in with_progress(receivers, "Deciding connections"):
        is_name = receiver.kind is EndKind.NAME
        clients = ((sender, ends.copy) for sender, ends in senders if sender in receiver.clients)
        by_verdicts = defaultdict[tuple[BothDirections, ...], list[frozenset[MatrixEnd]]](list)
        for sender, list_ends in clients if is_name else index.toward(receiver):
            if EndKind.WORKLOAD in (sender.kind, receiver.kind):
                verdicts = tuple(map(_both_directions, sender.roles, receiver.roles))
                if result_of(*verdicts):
                    by_verdicts[verdicts].append(list_ends())
        for verdicts, found in by_verdicts.items():
            yield Block(frozenset[MatrixEnd]().union(*found), alike, result_of(*verdicts))


def regroup(blocks: Iterable[Block[Value]], values: Callable[[Value], Iterable[Other]]) -> list[Block[Other]]:
    """Replace each block's value with those that `values` derives from it, and merge blocks with equal values."""
    values = cache(lambda value, derive=values: tuple(derive(value)))
    # First join the sources that have the same destinations, and then the destinations that have the same sources.
    sources = defaultdict[tuple[Other, frozenset[MatrixEnd]], set[MatrixEnd]](set)
    for block in blocks:
        for value in values(block.value):
            sources[value, block.destinations] |= block.sources
    destinations = defaultdict[tuple[Other, frozenset[MatrixEnd]], set[MatrixEnd]](set)
    for (value, receivers), senders in sources.items():
        destinations[value, frozenset(senders)] |= receivers
    merged = (Block(senders, frozenset(receivers), value) for (value, senders), receivers in destinations.items())
    return [block for block in map(_without_loop, merged) if block.sources and block.destinations]


def pair_result(by_version: Mapping[int, Mapping[Value, PortSet]]) -> PairResult[Value]:
    """Flatten the ports by IP version into a PairResult. What is the same for every version is listed once."""
    results = (
        PortResult(about, ports, None if all(other.get(about) == ports for other in by_version.values()) else version)
        for version, found in by_version.items()
        for about, ports in found.items()
    )
    return tuple(dict.fromkeys(results))


def count_pairs(blocks: Iterable[Block[Value]]) -> int:
    """The number of distinct pairs in the blocks, not counting a single pod's pair with itself."""
    reaching = defaultdict[MatrixEnd, set[MatrixEnd]](set)
    for block in blocks:
        for destination in block.destinations:
            reaching[destination] |= block.sources
    return sum(len(sources) - (end in sources and not end.replicated) for end, sources in reaching.items())


def _classes(ends: Iterable[MatrixEnd]) -> list[Alike]:
    """Group the ends that policy cannot tell apart."""
    alike = defaultdict[Hashable, list[MatrixEnd]](list)
    for end in ends:
        alike[end.kind, end.roles].append(end)
    return [Alike(group[0], frozenset(group)) for group in alike.values()]


def _both_directions(senders: EndpointClasses, receivers: EndpointClasses) -> BothDirections:
    both: BothDirections = ()
    for version, sender in senders:
        for other_version, receiver in receivers:
            if version == other_version:
                both += ((version, sender.egress.toward(receiver), receiver.ingress.toward(sender)),)
    return both


def _without_loop(block: Block[Value]) -> Block[Value]:
    """Drop a single pod's meaningless pair with itself, unless that would mean splitting the block."""

    def single(ends: frozenset[MatrixEnd]) -> set[MatrixEnd]:
        return {end for end in ends if not end.replicated} if len(ends) == 1 else set()

    return Block(block.sources - single(block.destinations), block.destinations - single(block.sources), block.value)
