"""`python -m bench`."""

import os
import signal
import sys
from pathlib import Path

import click
import msgspec

from bench import disruption, docs, limits, programs, report, scale
from bench.chart import chart
from bench.figures import HBONE, NO_MESH, ratios
from bench.loads import LOADS
from bench.result import Result, own_versions, this_machine
from bench.rounds import CONTENDERS, run_rounds
from bench.scale import pod_tables
from kernel.descriptors import raise_descriptor_limit
from watchword.errors import WatchwordError

_RESULT = Path(__file__).parent.parent / "build/bench.json"
_DATA_PATH = list(dict.fromkeys(measure for load in LOADS for measure in load.measures))
_MEASURES = [*_DATA_PATH, "disruption", "scale", "pod_tables"]
_NEED_ROOT = {"scale", "pod_tables"}


@click.command()
@click.option("--only", multiple=True, type=click.Choice([*_MEASURES, HBONE]), help="Take just this. Repeatable.")
@click.option("--contender", multiple=True, type=click.Choice(list(CONTENDERS)), help="Run just this one. Repeatable.")
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True, help="Samples of each figure.")
@click.option("--seconds", default=2, type=click.IntRange(1), show_default=True, help="The length of a sample.")
@click.option("--docs", "into_docs", is_flag=True, help="Rewrite the figures in docs/performance.md, and its chart.")
def main(only: tuple[str, ...], contender: tuple[str, ...], rounds: int, seconds: int, into_docs: bool) -> None:
    """Measure Watchword beside no mesh and an HAProxy mTLS pair. Print the figures, and write build/bench.json."""
    measures, contenders = set(only or _MEASURES), set(contender or CONTENDERS)
    if HBONE in measures:
        contenders = {*contender, HBONE, NO_MESH}  # added latency needs the last
        measures.update(measures.intersection(_DATA_PATH) or _DATA_PATH)
    loads = [load for load in LOADS if measures.intersection(load.measures)]
    if into_docs and loads and (len(loads) < len(LOADS) or len(contenders) < len(CONTENDERS)):
        raise click.UsageError("--docs needs the whole table: every contender, and every measure of the data path")
    if measures & _NEED_ROOT and os.geteuid() != 0:
        if only:
            raise click.UsageError("the measures scale and pod_tables need root")
        click.echo("Leaving out the measures scale and pod_tables, which need root.", err=True)
        measures -= _NEED_ROOT

    raise_descriptor_limit()
    result = Result(this_machine(), own_versions(), rounds, seconds, limits.IDLE_CONNECTIONS)
    if loads:
        programs.fetch_missing()
        result.versions |= programs.versions()
        result.samples, result.contenders = run_rounds(
            loads, {name: CONTENDERS[name] for name in contenders}, rounds, seconds
        )
        result.ratios, result.hbone_ratios = ratios(result.samples), ratios(result.samples, HBONE)
        _publish(result, "data path", report.table(result), into_docs=into_docs)
        if into_docs:
            docs.CHART.write_text(chart(result.ratios, result.hbone_ratios))
    if "disruption" in measures:
        programs.fetch_missing()
        result.disruption = disruption.measure()
        _publish(result, "disruption", disruption.table(result.disruption), into_docs=into_docs)
    if "scale" in measures:
        result.scale = scale.measure()
        _publish(result, "scale", scale.table(result.scale), into_docs=into_docs)
    if "pod_tables" in measures:
        programs.fetch_missing()
        result.pod_tables = pod_tables.measure()
        _publish(result, "pod tables", pod_tables.table(result.pod_tables), into_docs=into_docs)


def _publish(result: Result, section: str, table: str, *, into_docs: bool) -> None:
    """After each part, so that a failure in the next one loses nothing."""
    click.echo(f"{table}\n")
    _RESULT.parent.mkdir(exist_ok=True)
    _RESULT.write_bytes(msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    if into_docs:
        docs.rewrite_section(docs.PAGE, section, docs.without_targets(table))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the temporary files go
    try:
        main()
    except WatchwordError as error:
        sys.exit("\n".join(error.lines()))
