"""The option --flows of `diff` and `matrix`, which says where to learn what is really in use."""

from collections.abc import Sequence
from typing import NamedTuple

import click

from watchword.analysis.flows.period import Remark
from watchword.analysis.flows.selection import Selection
from watchword.analysis.matrix.ends import MatrixEnd
from watchword.analysis.matrix.usage import RecordedUse
from watchword.analysis.snapshot import Snapshot
from watchword.cli import options
from watchword.cli.cluster_options import ClusterOptions
from watchword.cli.flow_input import FlowInput
from watchword.errors import WatchwordError
from watchword.wording import some_of

flows_option = click.option(
    "--flows",
    "flow_files",
    type=options.PATH,
    metavar="FILE",
    multiple=True,
    help="Learn what is in use from this saved record or log, or - for standard input. Without -f, the default is the"
    " cluster's record. May be repeated.",
)


class KnownUse(NamedTuple):
    """What is in use, with the sentences that say for which period that holds, or why it is not known."""

    usage: RecordedUse | None
    remarks: list[Remark]


def read_use(
    origin: ClusterOptions, flow_files: Sequence[str], ends: Sequence[MatrixEnd], *states: Snapshot
) -> KnownUse:
    """A cluster whose record cannot be read is no error, since the command's own answer does not depend on that."""
    source = FlowInput(Selection(), origin.system_namespace)
    pods = (pod for state in states for workload in state.workloads for pod in workload.pods)
    if flow_files:
        usage = RecordedUse(ends, pods, source.read_files(flow_files), source.record)
        source.gaps.sum_up()
    elif origin.files:
        return KnownUse(None, [Remark("what is in use is not known; give a saved record or a log with --flows")])
    else:
        try:
            source.fetch_record(origin.kubeconfig, origin.context, namespace=origin.namespace)
        except WatchwordError as error:
            return KnownUse(None, [Remark(f"what is in use is not known: {error}")])
        usage = RecordedUse(ends, pods, source.record.flows(), source.record)
    remarks = source.remarks()
    if not source.record:
        remarks.append(Remark("a log lacks most traffic that no proxy carries, so the use of all else is unknown"))
    if usage.strays:
        remarks.append(Remark(f"there are also flows of workloads that were not read: {some_of(sorted(usage.strays))}"))
    return KnownUse(usage, remarks)


def check_standard_input(flow_files: Sequence[str], *others: str) -> None:
    if "-" in flow_files and "-" in others:
        raise WatchwordError("standard input cannot hold both manifests and flows; put one of them in a file")
