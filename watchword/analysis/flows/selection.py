"""The filters of `watchword flows`."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from watchword.analysis.flows.record import LoggedEnd, LogRecord
from watchword.analysis.flows.recorded import SummedEnd

EndTest = Callable[[LoggedEnd], bool]


@dataclass(frozen=True)
class _Test:
    """The test of one END."""

    text: str
    matches: EndTest
    needs_pods: bool  # it may ask for a pod's name, address or SPIFFE ID, which the lasting record does not have

    def __call__(self, end: LoggedEnd) -> bool:
        return self.matches(end)


def end_test(text: str) -> EndTest:
    """Parse an END of --from or --to into a function that tests one end of a record."""
    with suppress(ValueError):
        network = ip_network(text, strict=False)
        return _Test(text, lambda end: bool(end.address) and ip_address(end.address) in network, needs_pods=True)
    parts = text.split("/")
    if not text.startswith("spiffe://") and (not all(parts) or (len(parts) > 2 and parts[1:-1] != ["sa"])):
        raise ValueError(
            "write NAMESPACE, NAMESPACE/POD (with * for any text), NAMESPACE/sa/NAME, a node or a CIDR, or a DNS name"
        )

    def name_to_match(end: LoggedEnd) -> str | None:
        match len(parts):
            case 1 if end.service:
                return end.service.partition("/")[0]
            case 1:
                return end.account.namespace if end.account else end.node
            case 2 if isinstance(end, SummedEnd) and end.pod and end.pod.count("/") > 1:
                # The record has a controller's name, with which its pods' names begin. Only a final * covers them all.
                namespace, _, controller = end.pod.split("/")
                return f"{namespace}/{controller}-" if text.endswith("*") else None
            case 2:
                return end.pod
            case _:
                return end.identity if text.startswith("spiffe://") else end.account and str(end.account)

    # Only text with a dot is tried as a DNS name, so that `shop*` still means namespaces.
    domain_pattern = text.lower().removesuffix(".") if "." in text else ""

    def test(end: LoggedEnd) -> bool:
        if end.domain_name and fnmatchcase(end.domain_name, domain_pattern):
            return True
        name = name_to_match(end)
        return name is not None and fnmatchcase(name, text)

    return _Test(text, test, text.startswith("spiffe://") or (len(parts) == 2 and not text.endswith(("-*", "/*"))))


class Selection(NamedTuple):
    """The filters. A record must pass each field that is set, and passes it by matching any of its values."""

    namespaces: Collection[str] = ()
    sources: Collection[EndTest] = ()
    destinations: Collection[EndTest] = ()
    ports: Collection[int] = ()
    protocols: Collection[str] = ()
    nodes: Collection[str] = ()
    verdict: str | None = None
    audit: bool = False
    plaintext: bool = False
    since: datetime | None = None

    @property
    def ends_that_need_pods(self) -> list[str]:
        """The ENDs that the lasting record cannot match to its workloads."""
        return [
            test.text for test in (*self.sources, *self.destinations) if isinstance(test, _Test) and test.needs_pods
        ]

    def admits(self, line: LogRecord) -> bool:
        accounts = (line.source.account, line.destination.account)
        return (
            (not self.namespaces or any(account and account.namespace in self.namespaces for account in accounts))
            and (not self.sources or any(test(line.source) for test in self.sources))
            and (not self.destinations or any(test(line.destination) for test in self.destinations))
            and (not self.ports or line.destination.port in self.ports)
            and (not self.protocols or line.protocol in self.protocols)
            and (not self.nodes or line.node in self.nodes)
            and self.verdict in (None, "deny" if line.denied_by_destination else line.verdict)
            and (not self.audit or line.audit is not None)
            and (not self.plaintext or line.plaintext)
            and (self.since is None or line.time >= self.since)
        )
