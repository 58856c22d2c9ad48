"""Whether a run met the targets against ztunnel."""

import statistics

from msgspec import Struct

from bench.figures import ZTUNNEL, Samples
from bench.ratios import paired
from bench.targets import ZTUNNEL_TARGETS, Target


class Verdict(Struct, frozen=True):
    """`value` and `met` are None if the run did not measure the figure, or if noise swamped it."""

    target: str
    value: float | None
    met: bool | None


def against_ztunnel(samples: Samples) -> dict[str, Verdict]:
    verdicts = {}
    for title, target in ZTUNNEL_TARGETS.items():
        value = _value(samples, target)
        verdicts[title] = Verdict(str(target), value, None if value is None else target.is_met(value))
    return verdicts


def _value(samples: Samples, target: Target) -> float | None:
    if target.is_ratio:
        ratio = paired(samples, target.figure, target.contender, ZTUNNEL)
        return ratio.median if ratio else None
    values = samples.get(target.figure, {}).get(target.contender)
    return statistics.median(values) if values else None
