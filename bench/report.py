"""A result in Markdown, padded so that it reads as well in a terminal."""

import statistics
import textwrap
from collections.abc import Sequence

from bench.figures import FIGURES, HAPROXY, NO_MESH, RIVALS, TITLES, WATCHWORD, ZTUNNEL, Samples
from bench.ratios import both_ran, paired
from bench.result import Result
from bench.targets import HAPROXY_TARGETS, ZTUNNEL_TARGETS
from bench.verdicts import against_ztunnel

_LINE_LENGTH = 120


def table(result: Result) -> str:
    """Every figure, with Watchword's ratio to each rival that ran, and the targets against HAProxy."""
    samples = result.samples
    contenders = [name for name in TITLES if name in result.contenders]
    rivals = [name for name in RIVALS if name in contenders and WATCHWORD in contenders]
    columns = {"measure": [f"{FIGURES[name].title} ({FIGURES[name].unit})" for name in samples]}
    for contender in contenders:
        columns[TITLES[contender]] = [_spread(samples[name].get(contender, [])) for name in samples]
    for rival in rivals:
        columns[f"÷ {TITLES[rival]}"] = [_ratio(samples, name, WATCHWORD, rival) for name in samples]
    if HAPROXY in rivals:
        columns["target"] = [_haproxy_verdict(samples, name) for name in samples]
    return f"{_markdown([list(columns), *zip(*columns.values(), strict=True)])}\n\n{_conditions(result)}"


def ztunnel_targets(samples: Samples) -> str:
    """Every target has its row, whether or not this run measured it."""
    rows = [["Watchword ÷ ztunnel, both at their defaults", "figure", "target", "met"]]
    for title, verdict in against_ztunnel(samples).items():
        target = ZTUNNEL_TARGETS[title]
        if target.is_ratio:
            figure = _ratio(samples, target.figure, target.contender, ZTUNNEL)
        else:
            figure = "" if verdict.value is None else f"{_rounded(verdict.value)} {FIGURES[target.figure].unit}"
        met = {True: "yes", False: "no", None: ""}[verdict.met]
        rows.append([title, figure or "not measured", verdict.target, met])
    return _markdown(rows)


def _ratio(samples: Samples, figure: str, contender: str, rival: str) -> str:
    if not (FIGURES[figure].is_compared and both_ran(samples, figure, contender, rival)):
        return ""
    ratio, rounds = paired(samples, figure, contender, rival), len(samples[figure][rival])
    if ratio is None:
        return "lost in noise"
    if rounds == 1:
        return f"{ratio.median:.2f}"
    left_out = f", in {ratio.rounds} of {rounds} rounds" if ratio.rounds < rounds else ""
    return f"{ratio.median:.2f} ({ratio.lowest:.2f} to {ratio.highest:.2f}{left_out})"


def _haproxy_verdict(samples: Samples, figure: str) -> str:
    target, ratio = HAPROXY_TARGETS.get(figure), paired(samples, figure, WATCHWORD, HAPROXY)
    return f"{target}, {'met' if target.is_met(ratio.median) else 'missed'}" if target and ratio else ""


def _spread(values: Sequence[float]) -> str:
    if not values:
        return ""
    median = _rounded(statistics.median(values))
    return f"{median} ({_rounded(min(values))} to {_rounded(max(values))})" if len(values) > 1 else median


def _rounded(value: float) -> str:
    """To three digits, which is already more than repeats."""
    value = float(f"{value:.3g}")
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = ([cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["-" * width for width in widths], *body))


def _conditions(result: Result) -> str:
    machine, versions = result.machine, result.versions
    sentences = [
        f"Medians, with the range, of {result.rounds} x {result.seconds} s.",
        "A ratio is Watchword's figure divided by the rival's in the same round.",
        f"{machine.cores} cores of {machine.processor}, Linux {machine.kernel}, Python {versions['python']}.",
    ]
    if HAPROXY in result.contenders:
        sentences.append(f"HAProxy {versions['haproxy']} on OpenSSL {versions['haproxy_openssl']}.")
    if ZTUNNEL in result.contenders:
        sentences.append(f"ztunnel version {versions[ZTUNNEL]}.")
    added = (paired(result.samples, "added_latency", WATCHWORD, rival) for rival in RIVALS)
    if any(ratio and ratio.median == 0 for ratio in added):
        sentences.append("Back to back, Watchword adds nothing: its busy poll saves the wake-ups of no mesh.")
    if "idle_memory" in result.samples:
        sentences.append(f"Memory is one sample, at {result.idle_connections:,} connections.")
    for name in (name for name in TITLES if name in result.contenders and name != NO_MESH):
        facts = "; ".join(f"{key}: {value}" for key, value in result.contenders[name].items())
        sentences.append(f"{TITLES[name]} ({facts}).")
    return textwrap.fill(" ".join(sentences), _LINE_LENGTH, break_on_hyphens=False)
