"""One contender's figures divided by a rival's, round by round."""

import statistics

from msgspec import Struct

from bench.errors import BenchError
from bench.figures import FIGURES, HAPROXY, RIVALS, WATCHWORD, Samples
from bench.targets import HAPROXY_TARGETS

# The relay's busy poll keeps the processors awake, while with no mesh each message waits for one to wake. So back to
# back, Watchword can truly add less than nothing.
_MAY_BE_NEGATIVE = ("added_latency", "added_latency_p99")


class Ratio(Struct, frozen=True):
    """The median and the range of the rounds' ratios. `rounds` counts those that noise did not swamp."""

    median: float
    lowest: float
    highest: float
    rounds: int


def paired(samples: Samples, figure: str, contender: str, rival: str) -> Ratio | None:
    """Returns None if either did not run, or if noise has swamped half of the rounds or more.

    The two met the load one straight after the other, so a slow spell of the machine mostly cancels within a round.
    """
    if not both_ran(samples, figure, contender, rival):
        return None
    pairs = list(zip(samples[figure][contender], samples[figure][rival], strict=True))
    kept = [max(ours, 0) / theirs for ours, theirs in pairs if _is_credible(figure, ours, theirs)]
    if 2 * len(kept) <= len(pairs):
        return None
    return Ratio(statistics.median(kept), min(kept), max(kept), len(kept))


def both_ran(samples: Samples, figure: str, contender: str, rival: str) -> bool:
    return {contender, rival} <= samples.get(figure, {}).keys()


def every_ratio(samples: Samples, contender: str) -> dict[str, dict[str, Ratio]]:
    """By rival and figure."""
    compared = [name for name in samples if FIGURES[name].is_compared]
    found = {
        rival: {name: ratio for name in compared if (ratio := paired(samples, name, contender, rival))}
        for rival in RIVALS
    }
    return {rival: by_figure for rival, by_figure in found.items() if by_figure}


def over_haproxy(samples: Samples, contender: str = WATCHWORD) -> dict[str, float]:
    """The median ratio of each figure that has a target against HAProxy, and that both have."""
    found = {}
    for name in (name for name in HAPROXY_TARGETS if both_ran(samples, name, contender, HAPROXY)):
        ratio = paired(samples, name, contender, HAPROXY)
        if ratio is None:
            raise BenchError(f"{name} is not above zero, so the machine is too busy to measure: {samples[name]}")
        found[name] = ratio.median
    return found


def _is_credible(figure: str, ours: float, theirs: float) -> bool:
    """A cost that is not above zero is noise, unless it may be negative.

    Even then the busy poll cannot save as much as the rival adds, since a round trip through the rival has twice as
    many further wake-ups.
    """
    return theirs > 0 and ours > (-theirs if figure in _MAY_BE_NEGATIVE else 0)
