"""Says what period some flows cover, and what they lack. An answer from flows is never complete without this."""

from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from watchword.analysis.flows.lasting_record import LastingRecord
from watchword.wording import some_of

# Namespaces are reported on one after another, so starts that are this close together count as one.
_SAME_START = timedelta(minutes=5)
_MAX_LAG = timedelta(minutes=32)  # between the reports of a node that has no new flow, and until they are recorded


class Remark(NamedTuple):
    """One sentence for the user."""

    text: str
    warning: bool = False


def timestamp(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def about_record(record: LastingRecord, namespaces: Collection[str], since: datetime | None) -> Iterator[Remark]:
    """`namespaces` are those that were asked about, or none for all. `since` is the value of --since."""
    starts = {name: start for name, start in record.starts().items() if not namespaces or name in namespaces}
    flows = [flow for flow in record.flows() if flow.subject.account]
    subjects = {flow.subject.account.namespace for flow in flows if flow.subject.account}
    until = record.until()
    end = f"{'' if record.read_at else 'its latest flow, at '}{timestamp(until)}" if until else "when it was saved"
    if starts:
        first = min(starts.values())
        later = sorted(name for name, start in starts.items() if start > first + _SAME_START)
        exception = f", but begins later for {some_of(later)}" if later else ""
        yield Remark(f"the record covers {timestamp(first)} to {end}{exception}")
        short = sorted(name for name, start in starts.items() if since and since < start)
        if short:
            begins = timestamp(min(starts[name] for name in short))
            whose = f" of {some_of(short)}" if len(short) < len(starts) else ""
            yield Remark(f"--since reaches further back than the record{whose}, which begins at {begins}", True)
    unknown = sorted(set(namespaces or subjects) - starts.keys())
    if unknown:
        hint = "" if record.read_at else "; save namespacereports together with flowrecords"
        yield Remark(f"the record does not say what period it covers for {some_of(unknown)}{hint}", True)

    left_out = {
        owner: count for owner, count in record.left_out(since).items() if not namespaces or owner[0] in namespaces
    }
    if left_out:
        owners = some_of(sorted("/".join(filter(None, owner)) for owner in left_out))
        yield Remark(f"connections that the record has left out, of {owners}: {sum(left_out.values()):,}", True)
    if record.damaged:
        yield Remark(f"damaged parts of the record that were skipped: {record.damaged:,}", True)
    if record.only:
        yield Remark(
            f"you may read only the record of {', '.join(record.only)}. It has no connection between other namespaces,"
            " and shows a node or a server in another only as what was dialled"
        )


def about_lag(now: datetime, since: datetime | None) -> Remark:
    """A node reports a new flow soon, but one that merely goes on only now and then."""
    if since and since > now - _MAX_LAG:
        return Remark("--since may hide flows that still go on, since the record's times lag by up to 30 minutes", True)
    return Remark("the record has a new flow within about two minutes, but counts and times lag by up to 30 minutes")


def about_agents_logs(begins: Mapping[str, datetime], since: datetime | None) -> Iterator[Remark]:
    """`begins` has the time of each node's first line."""
    if not begins:
        return
    first, last = min(begins.values()), max(begins.values())
    earlier = f", and on some nodes from {timestamp(first)}" if first + _SAME_START < last else ""
    yield Remark(f"the agents' logs cover {timestamp(last)} to now{earlier}")
    short = sorted(node for node, begin in begins.items() if since and since < begin)
    if short:
        yield Remark(f"--since reaches further back than the log of {some_of(short)}", True)


def about_log_files(period: tuple[datetime, datetime] | None, since: datetime | None) -> Iterator[Remark]:
    """`period` has the times of the earliest line and the latest."""
    if period:
        yield Remark(f"the log covers {timestamp(period[0])} to {timestamp(period[1])}")
        if since and since < period[0]:
            yield Remark("--since reaches further back than the log", True)
