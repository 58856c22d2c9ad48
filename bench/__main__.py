"""`python -m bench`."""

import os
import signal
import sys
from collections.abc import Collection
from pathlib import Path

import click
import msgspec

from bench import disruption, dns_names, docs, flow_record, limits, programs, report, repository, scale
from bench.chart import chart
from bench.figures import HAPROXY, HBONE, NO_MESH, TITLES, WATCHWORD, ZTUNNEL
from bench.loads import LOADS, Load
from bench.ratios import every_ratio, over_haproxy
from bench.result import Result, own_versions, this_machine
from bench.rounds import CONTENDERS, run_rounds, ztunnel_contender
from bench.scale import pod_tables
from bench.targets import ZTUNNEL_TARGETS
from bench.verdicts import against_ztunnel
from bench.ztunnel.contender import version as ztunnel_version
from kernel.descriptors import raise_descriptor_limit
from watchword.errors import WatchwordError

_RESULT = Path(__file__).parent.parent / "build/bench.json"
_DATA_PATH = list(dict.fromkeys(measure for load in LOADS for measure in load.measures))
_MEASURES = [*_DATA_PATH, "disruption", "dns", "repository", "scale", "pod_tables", "flow_record"]
_NEED_ROOT = {"scale", "pod_tables", "flow_record"}


@click.command()
@click.option("--only", multiple=True, type=click.Choice([*_MEASURES, HBONE]), help="Take just this. Repeatable.")
@click.option("--contender", multiple=True, type=click.Choice(list(TITLES)), help="Run just this one. Repeatable.")
@click.option(
    "--ztunnel",
    type=click.Path(exists=True, dir_okay=False, executable=True, resolve_path=True, path_type=Path),
    help="A ztunnel binary, to be the rival in place of HAProxy.",
)
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True, help="Samples of each figure.")
@click.option("--seconds", default=2, type=click.IntRange(1), show_default=True, help="The length of a sample.")
@click.option("--docs", "into_docs", is_flag=True, help="Rewrite the figures in docs/performance.md, and its chart.")
def main(
    only: tuple[str, ...], contender: tuple[str, ...], ztunnel: Path | None, rounds: int, seconds: int, into_docs: bool
) -> None:
    """Measure Watchword beside no mesh and a rival: an HAProxy mTLS pair, or Istio's ztunnel.

    Print the figures, and write build/bench.json.
    """
    measures = set(only or _MEASURES)
    if HBONE in measures:
        measures.update(measures.intersection(_DATA_PATH) or _DATA_PATH)
    loads = [load for load in LOADS if measures.intersection(load.measures)]
    contenders = choose_contenders(contender, has_ztunnel=bool(ztunnel), only_hbone=HBONE in measures)
    is_whole = len(loads) == len(LOADS) and contenders >= choose_contenders((), has_ztunnel=bool(ztunnel))
    if into_docs and loads and not is_whole:
        raise click.UsageError("--docs needs the whole table: every contender, and every measure of the data path")
    if measures & _NEED_ROOT and os.geteuid() != 0:
        if only:
            raise click.UsageError("the measures scale, pod_tables and flow_record need root")
        click.echo("Leaving out the measures scale, pod_tables and flow_record, which need root.", err=True)
        measures -= _NEED_ROOT

    raise_descriptor_limit()
    result = Result(this_machine(), own_versions(), rounds, seconds, limits.IDLE_CONNECTIONS)
    if loads:
        _measure_data_path(result, loads, contenders, ztunnel)
        _publish_data_path(result, into_docs=into_docs)
    if "disruption" in measures:
        programs.fetch_missing()
        result.disruption = disruption.measure()
        _publish(result, "disruption", disruption.table(result.disruption), into_docs=into_docs)
    if "dns" in measures:
        result.dns = dns_names.measure()
        _publish(result, "dns", dns_names.table(result.dns), into_docs=into_docs)
    if "repository" in measures:
        result.repository = repository.measure()
        _publish(result, "repository", repository.table(result.repository), into_docs=into_docs)
    if "scale" in measures:
        result.scale = scale.measure()
        _publish(result, "scale", scale.table(result.scale), into_docs=into_docs)
    if "pod_tables" in measures:
        programs.fetch_missing()
        result.pod_tables = pod_tables.measure()
        _publish(result, "pod tables", pod_tables.table(result.pod_tables), into_docs=into_docs)
    if "flow_record" in measures:
        result.flow_record = flow_record.measure()
        _publish(result, "flow record", flow_record.table(result.flow_record), into_docs=into_docs)


def choose_contenders(named: Collection[str], *, has_ztunnel: bool, only_hbone: bool = False) -> set[str]:
    if ZTUNNEL in named and not has_ztunnel:
        raise click.UsageError("--contender ztunnel needs --ztunnel, with the path of its binary")
    if only_hbone:
        return {HBONE, NO_MESH, *(named or ([ZTUNNEL] if has_ztunnel else []))}  # added latency needs no mesh
    return set(named or (NO_MESH, ZTUNNEL if has_ztunnel else HAPROXY, WATCHWORD, HBONE))


def _measure_data_path(result: Result, loads: list[Load], names: set[str], ztunnel: Path | None) -> None:
    contenders = {name: CONTENDERS[name] for name in names - {ZTUNNEL}}
    if ztunnel and ZTUNNEL in names:
        result.versions[ZTUNNEL] = ztunnel_version(ztunnel)
        contenders[ZTUNNEL] = ztunnel_contender(ztunnel)
    programs.fetch_missing()
    result.versions |= programs.versions()
    result.samples, result.contenders = run_rounds(loads, contenders, result.rounds, result.seconds)
    result.ratios, result.hbone_ratios = over_haproxy(result.samples), over_haproxy(result.samples, HBONE)
    result.paired_ratios = {name: every_ratio(result.samples, name) for name in (WATCHWORD, HBONE)}
    if ZTUNNEL in names:
        result.ztunnel_targets = against_ztunnel(result.samples)


def _publish_data_path(result: Result, *, into_docs: bool) -> None:
    with_ztunnel = ZTUNNEL in result.contenders
    targets = report.ztunnel_targets(result.samples) if with_ztunnel else ""
    _publish(result, "data path", report.table(result), targets, into_docs=into_docs)
    if into_docs:
        docs.CHART.write_text(_ztunnel_chart(result) if with_ztunnel else chart(result.ratios, result.hbone_ratios))


def _ztunnel_chart(result: Result) -> str:
    figures = [target.figure for target in ZTUNNEL_TARGETS.values() if target.is_ratio]

    def medians(contender: str) -> dict[str, float]:
        ratios = result.paired_ratios[contender].get(ZTUNNEL, {})
        return {name: ratios[name].median for name in figures if name in ratios}

    return chart(medians(WATCHWORD), medians(HBONE), ZTUNNEL)


def _publish(result: Result, section: str, table: str, public_targets: str = "", *, into_docs: bool) -> None:
    """After each part, so that a failure in the next one loses nothing. The docs get no targets but the public ones."""
    click.echo(f"{table}\n\n{public_targets}".rstrip() + "\n")
    _RESULT.parent.mkdir(exist_ok=True)
    _RESULT.write_bytes(msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    if into_docs:
        docs.rewrite_section(docs.PAGE, section, f"{docs.without_targets(table)}\n\n{public_targets}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the temporary files go
    try:
        main()
    except WatchwordError as error:
        sys.exit("\n".join(error.lines()))
