"""Where the commands get flows from: the lasting record, the agents' logs, or files of either."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from http import HTTPStatus
from itertools import filterfalse
from typing import TYPE_CHECKING

from watchword.analysis.flows.lasting_record import LastingRecord
from watchword.analysis.flows.lines import LogGaps, is_saved_record, read_files
from watchword.analysis.flows.overlap import Overlap
from watchword.analysis.flows.period import Remark, about_agents_logs, about_lag, about_log_files, about_record
from watchword.analysis.flows.record import LogRecord
from watchword.analysis.flows.recorded import SummedLine
from watchword.analysis.flows.selection import Selection
from watchword.cli.output import note, warn
from watchword.errors import WatchwordError

if TYPE_CHECKING:
    from watchword.kube.api import Api

_Take = Callable[[LogRecord], None]


class FlowInput:
    """Reads the flows that a selection admits, and keeps what must be said about them.

    Where the record and a log have the same connection, it is passed on once. The modules that talk to the API server
    are imported late, since `kubernetes` is slow to import.
    """

    def __init__(self, selection: Selection, system_namespace: str, namespaces: Collection[str] = ()) -> None:
        """`namespaces` are those that the user asks about, if the selection does not say."""
        self._selection = selection
        self._namespaces = selection.namespaces or namespaces
        self._system_namespace = system_namespace
        self._remarks: list[Remark] = []
        self._up_to_date = False  # the logs have supplied what the record has yet to learn
        self.gaps = LogGaps(warn)
        self.record = LastingRecord(system_namespace, warn)
        self.complete = True  # every node's log that was tried could be read

    def read_files(self, paths: Sequence[str], *, logs_only: str = "") -> Iterator[LogRecord]:
        """Yield the flows of logs and saved records. `logs_only` names an option that rules a saved record out."""

        def take_record(name: str, text: str) -> None:
            if self.gaps.period:  # only a pipe can get here, since it cannot be looked into beforehand
                raise WatchwordError(f"{name} is a saved record; name it before the logs")
            self.record.add_text(name, text)
            if logs_only:
                raise WatchwordError(f"{name} is a saved record, and {logs_only} needs a log's lines")

        # Saved records are read first, so that a log's lines can be checked against them as they go by.
        for path in sorted(dict.fromkeys(paths), key=lambda path: not is_saved_record(path)):
            overlap = Overlap(self._recorded())
            lines = filter(self._selection.admits, read_files([path], self.gaps, take_record))
            yield from filterfalse(overlap.has, lines)
        yield from self._recorded()
        self._remarks += about_log_files(self.gaps.period, None if self.record else self._selection.since)

    def read_cluster(self, kubeconfig: str | None, context: str | None, take: _Take) -> None:
        """Pass on the record's flows, and then the logs' lines that are not in it yet. Either may be unavailable."""
        from watchword.analysis.flows.record_client import NoRecordError
        from watchword.kube.api import Api, ApiError

        api = Api(kubeconfig, context)
        try:
            self.fetch_record(kubeconfig, context, api)
        except NoRecordError as error:
            try:
                self._read_logs(api, take, follow=False)
            except ApiError as log_error:
                if log_error.status != HTTPStatus.FORBIDDEN:
                    raise
                raise WatchwordError(f"{error}, and the agents' logs cannot be read: {log_error}") from None
            self._remarks.append(Remark(f"only the agents' logs were read: {error}", error.forbidden))
            return
        flows = self._recorded()
        overlap = Overlap(flows)
        for flow in flows:
            take(flow)
        try:
            self._read_logs(api, lambda line: None if overlap.has(line) else take(line), follow=False)
        except WatchwordError as error:
            forbidden = isinstance(error, ApiError) and error.status == HTTPStatus.FORBIDDEN
            why = "you may not read the agents' logs" if forbidden else str(error)
            self._remarks.append(Remark(f"only the record was read: {why}", not forbidden))
        else:
            self._up_to_date = True

    def read_logs(self, kubeconfig: str | None, context: str | None, take: _Take, *, follow: bool) -> None:
        """Pass on the lines of the agents' logs, with no regard to the record."""
        from watchword.kube.api import Api, ApiError

        try:
            self._read_logs(Api(kubeconfig, context), take, follow=follow)
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            raise WatchwordError(
                f"{error}; --follow, --node, -o wide and -o json need the agents' logs, but the table, -o record and"
                " `watchword suggest` with no LOG do not"
            ) from None

    def fetch_record(
        self, kubeconfig: str | None, context: str | None, api: "Api | None" = None, namespace: str = ""
    ) -> None:
        """Set `record`. One who may not read it all gets the namespaces asked about, `namespace` or the context's."""
        from watchword.analysis.flows.record_client import fetch_record
        from watchword.kube.api import Api
        from watchword.kube.contexts import namespace_of

        namespaces = list(self._namespaces) or [namespace or namespace_of(kubeconfig, context)]
        self.record = fetch_record(api or Api(kubeconfig, context), self._system_namespace, namespaces, warn)

    def remarks(self) -> list[Remark]:
        """What period the flows cover, and what they lack. Call it after reading them."""
        if not self.record:
            return self._remarks
        remarks = [*about_record(self.record, self._namespaces, self._selection.since), *self._remarks]
        if self.record.read_at and not self._up_to_date:
            remarks.append(about_lag(self.record.read_at, self._selection.since))
        if ends := self._selection.ends_that_need_pods:
            text = f"the record has no pod's name, address or SPIFFE ID, so it may lack flows of {', '.join(ends)}"
            remarks.append(Remark(f"{text}; NAMESPACE/sa/NAME finds them all", True))
        return remarks

    def _recorded(self) -> list[SummedLine]:
        return list(filter(self._selection.admits, self.record.flows()))

    def _read_logs(self, api: "Api", take: _Take, *, follow: bool) -> None:
        from watchword.analysis.flows.agents import AgentLogs

        def take_selected(line: LogRecord) -> None:
            if self._selection.admits(line):
                take(line)

        since = self._selection.since
        logs = AgentLogs(api, self._system_namespace, self._selection.nodes, since, take_selected, self.gaps)
        logs.reports_rotation = not self.record
        logs.run(follow=follow)
        self.complete = logs.complete
        if not self.record:
            self._remarks += about_agents_logs(logs.begins, since)


def print_remarks(remarks: Iterable[Remark]) -> None:
    for remark in remarks:
        (warn if remark.warning else note)(remark.text)
