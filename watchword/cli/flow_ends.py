"""What `watchword flows --ended` prints."""

import json
from collections import defaultdict

import click
import msgspec

from watchword.analysis.flows.record import EndRecord, LogRecord
from watchword.cli.output import print_table

_END_FIELDS = (
    *("time", "event", "node", "direction", "protocol", "source", "destination", "mtls", "service"),
    *("sent_bytes", "received_bytes", "seconds"),
)


class _Sums(msgspec.Struct):
    count: int = 0
    from_client: int = 0
    from_server: int = 0
    longest: float = 0


class EndPrinter:
    """Prints the lines of ended connections as JSON, or sums them up in a table."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._rows = defaultdict[tuple[str, ...], _Sums](_Sums)

    def take(self, line: LogRecord) -> None:
        assert isinstance(line, EndRecord)
        if self._as_json:
            fields = msgspec.to_builtins(line)
            click.echo(
                json.dumps({name: fields[name] for name in _END_FIELDS if name in fields}, separators=(",", ":"))
            )
        row = line.source.principal, line.destination.principal, line.port, line.direction, line.service or "-"
        sums, (from_client, from_server) = self._rows[row], line.bytes_by_sender
        sums.count += 1
        sums.from_client += from_client
        sums.from_server += from_server
        sums.longest = max(sums.longest, line.seconds)

    def finish(self) -> None:
        if not self._rows:
            click.echo("No ended connections found. Only those that a proxy carries have such a line.", err=True)
        elif not self._as_json:
            print_table(
                ("FROM", "TO", "PORT", "SIDE", "SERVICE", "COUNT", "CLIENT'S BYTES", "SERVER'S BYTES", "LONGEST"),
                (
                    (*row, f"{sums.count:,}", f"{sums.from_client:,}", f"{sums.from_server:,}", f"{sums.longest:,.3f}s")
                    for row, sums in sorted(self._rows.items())
                ),
            )
