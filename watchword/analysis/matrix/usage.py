"""Which of the connections between a matrix's ends were really made, for `diff` and the page of `matrix`.

There are three answers. A connection is `used` if a flow shows it. It is `not seen` only if the lasting record would
have had it: the record covers the client or the server, and has left out nothing of theirs. Otherwise its use is
`unknown`. A log alone never gives `not seen`, since it lacks most of what no proxy carries.

A flow names a workload, so it counts for each end into which policy splits that workload.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from identity.spiffe import SpiffeID
from policy.addresses import parse_address
from policy.flow import Direction
from policy.objects import Pod
from policy.peers import DomainName
from policy.ports import PortRange, Protocol
from watchword.analysis.flows.lasting_record import LastingRecord
from watchword.analysis.flows.period import timestamp
from watchword.analysis.flows.record import LoggedAccount, LoggedEnd, LogRecord
from watchword.analysis.flows.recorded import SummedLine
from watchword.analysis.foreign_identities import stand_ins_for
from watchword.analysis.matrix.ends import EndKind, MatrixEnd
from watchword.analysis.matrix.ports import PortSet


class UseState(StrEnum):
    """What is known of the use of some connections."""

    USED = "used"
    NOT_SEEN = "not-seen"
    UNKNOWN = "unknown"


class Stranger(NamedTuple):
    """A client that has flows and is none of the ends, as a workload of another namespace is for a tenant."""

    name: str
    account: LoggedAccount | None  # None for a node


_Path = tuple[MatrixEnd | Stranger, MatrixEnd, Protocol, int]


class Use(NamedTuple):
    """The connections that were made from one end to one port of another."""

    source: MatrixEnd | Stranger
    destination: MatrixEnd
    protocol: Protocol
    port: int
    connections: int  # zero if they have only stayed open
    sampled: bool  # there were at least that many
    last_seen: datetime

    def order(self) -> tuple[float, str, str, str, int]:
        """A key that sorts the latest first."""
        return -self.last_seen.timestamp(), self.source.name, self.destination.name, self.protocol, self.port

    def is_in(self, ports: PortSet) -> bool:
        return bool(ports & PortSet.of([PortRange(self.protocol, self.port, self.port)]))

    def fields(self) -> dict[str, object]:
        """As JSON output shows it."""
        return {
            "from": self.source.name,
            "to": self.destination.name,
            "protocol": self.protocol,
            "port": self.port,
            "count": self.connections,
            "sampled": self.sampled,
            "lastSeen": timestamp(self.last_seen),
        }


class RecordedUse:
    """The flows that went through, by the ends that they belong to."""

    def __init__(
        self, ends: Sequence[MatrixEnd], pods: Iterable[Pod], lines: Iterable[LogRecord], record: LastingRecord
    ) -> None:
        """`pods` are those of the ends. `lines` includes the flows of `record`, and may be what fills it."""
        self._finder = _EndFinder(ends, pods)
        self._to = defaultdict[MatrixEnd, list[Use]](list)
        self._unclear: set[tuple[MatrixEnd, Direction]] = set()  # it has flows whose peer or port was not kept
        self._withheld: set[MatrixEnd] = set()  # it has reached servers that its record does not name
        self.strays: set[str] = set()  # the pods and workloads that have flows, and are not among the ends
        self._add(lines)
        self._recorded = {end for end in ends if end.namespace in record.coverage}
        for namespace, workload in record.incomplete():
            lacking = self._finder.named(f"{namespace}/{workload}") if workload else self._finder.within(namespace)
            self._recorded.difference_update(lacking)

    def between(self, sources: Collection[MatrixEnd], destinations: Iterable[MatrixEnd], ports: PortSet) -> list[Use]:
        """The uses from any of the sources to any of the destinations, on these ports. The latest is first."""
        uses = (use for end in destinations for use in self._to.get(end, ()))
        found = [use for use in uses if use.source in sources and use.is_in(ports)]
        return sorted(found, key=Use.order)

    def of_strangers(self, destination: MatrixEnd) -> list[tuple[Stranger, Use]]:
        return [(use.source, use) for use in self._to.get(destination, ()) if isinstance(use.source, Stranger)]

    def state(self, sources: Collection[MatrixEnd], destinations: Collection[MatrixEnd], ports: PortSet) -> UseState:
        """`used` if any of these connections is, and `not seen` if all are."""
        if self.between(sources, destinations, ports):
            return UseState.USED
        # A server's record speaks for all its clients. For the other servers, each client's own must.
        others = {end.namespace for end in destinations if not self.has_all(end, Direction.INGRESS)}
        known = not others or all(
            self.has_all(end, Direction.EGRESS) and (self.names_all_servers(end) or others == {end.namespace})
            for end in sources
        )
        return UseState.NOT_SEEN if known else UseState.UNKNOWN

    def has_all(self, end: MatrixEnd, direction: Direction) -> bool:
        """Whether the record has all of this end's flows in one direction."""
        return end in self._recorded and (end, direction) not in self._unclear

    def names_all_servers(self, end: MatrixEnd) -> bool:
        """False for a client in a tenant's record that has reached a node, or another namespace."""
        return end not in self._withheld

    def _add(self, lines: Iterable[LogRecord]) -> None:
        sides = defaultdict[_Path, dict[Direction, Use]](dict)
        denied: set[_Path] = set()  # by the server, at least once
        for line in lines:
            made = line.verdict == "allow" and line.went_through
            if line.protocol is None or not (made or line.direction is Direction.INGRESS):
                continue
            if line.peer.withheld or line.peer.unnamed or not line.destination.port:
                if made:
                    self._note_unclear(line)
                continue
            for source, destination in self._pairs(line):
                key = source, destination, line.protocol, line.destination.port
                if made:
                    sides[key][line.direction] = _with_line(sides[key].get(line.direction), key, line)
                else:
                    denied.add(key)
        for key, by_side in sides.items():
            # Both sides count a connection. A client that has no tunnel may not know that the server denied it.
            if Direction.INGRESS in by_side or key not in denied:
                use = by_side.get(Direction.INGRESS) or by_side[Direction.EGRESS]
                self._to[key[1]].append(use._replace(last_seen=max(side.last_seen for side in by_side.values())))

    def _note_unclear(self, line: LogRecord) -> None:
        for end in self._finder.find(line.subject):
            if line.peer.withheld:
                self._withheld.add(end)
            else:
                self._unclear.add((end, line.direction))

    def _pairs(self, line: LogRecord) -> list[tuple[MatrixEnd | Stranger, MatrixEnd]]:
        for end in (line.source, line.destination):
            if end.pod and not self._finder.find(end):
                self.strays.add(end.pod)
        sources = self._finder.find(line.source)
        if not sources and (line.source.pod or line.source.node):
            stranger = Stranger(line.source.name, line.source.account)
            return [(stranger, end) for end in self._finder.find(line.destination)]
        return [(source, end) for source in sources for end in self._finder.find(line.destination, source)]


def _with_line(use: Use | None, key: _Path, line: LogRecord) -> Use:
    sampled = line.sampled if isinstance(line, SummedLine) else line.by == "table"
    if use is None:
        return Use(*key, line.count, sampled, line.time)
    return Use(*key, use.connections + line.count, use.sampled or sampled, max(use.last_seen, line.time))


class _EndFinder:
    """Finds the matrix's ends for one end of a flow."""

    def __init__(self, ends: Sequence[MatrixEnd], pods: Iterable[Pod]) -> None:
        self._of_kind = {kind: [end for end in ends if end.kind is kind] for kind in EndKind}
        self._named = defaultdict[str, set[MatrixEnd]](set)  # by each name that a flow may give a pod or a workload
        self._stems = defaultdict[LoggedAccount, set[tuple[str, MatrixEnd]]](set)  # how their pods' names begin
        for end in self._of_kind[EndKind.WORKLOAD]:
            for name in (end.name, *(f"{end.namespace}/{pod}" for pod in end.pods)):
                self._named[name].add(end)
        for pod in pods:
            own, stem = self.named(str(pod.ref)), pod.workload.rpartition("/")[2]
            self._named[f"{pod.ref.namespace}/{pod.workload}"].update(own)
            stem = stem[:-1] if stem.endswith("*") else f"{stem}-"
            self._stems[LoggedAccount(pod.ref.namespace, pod.service_account)].update((stem, end) for end in own)
        self._by_stem = cache(self._search_stems)

    def named(self, name: str) -> list[MatrixEnd]:
        return list(self._named.get(name, ()))

    def within(self, namespace: str) -> list[MatrixEnd]:
        return [end for end in self._of_kind[EndKind.WORKLOAD] if end.namespace == namespace]

    def find(self, logged: LoggedEnd, client: MatrixEnd | None = None) -> list[MatrixEnd]:
        """`client` is given for a server, since a DNS name is an end only for the clients that have a rule for it."""
        if logged.pod and logged.account:
            # A ServiceAccount is an end of its own if a policy names it, and no pod of it is known.
            workload = self.named(logged.pod) or self._by_stem(logged.account, logged.pod)
            return list({*workload, *self.named(str(logged.account))})
        nodes = self._of_kind[EndKind.NODE]
        if logged.node:  # manifests seldom have the real nodes, and then those that were made up stand for them
            return [end for end in nodes if end.name.partition("[")[0] == logged.node] or nodes
        if logged.identity:
            foreign = self._of_kind[EndKind.FOREIGN]
            candidates = stand_ins_for(SpiffeID.parse(logged.identity))
            matches = ([end for end in foreign if end.identity == candidate] for candidate in candidates)
            return _at(logged.address, next(filter(None, matches), []))
        if logged.domain_name and (by_name := self._of_name(logged.domain_name, client)):
            return _at(logged.address, by_name)
        return (_at(logged.address, nodes) if logged.address else []) or _at(
            logged.address, self._of_kind[EndKind.OUTSIDE]
        )

    def _search_stems(self, account: LoggedAccount, pod: str) -> list[MatrixEnd]:
        """The workload of this account whose name begins that of an unknown pod, or equals that of another kind's."""
        name, is_pod = f"{pod.rpartition('/')[2]}-", pod.count("/") == 1
        stems = self._stems.get(account, ())
        found = [(stem, end) for stem, end in stems if stem == name or (is_pod and name.startswith(stem))]
        longest = max((stem for stem, _ in found), key=len, default="")
        return [end for stem, end in found if stem == longest]

    def _of_name(self, name: str, client: MatrixEnd | None) -> list[MatrixEnd]:
        """The ends of the narrowest pattern that matches the name, among those that the client has a rule for."""
        own = [(end.domain_name or "", end) for end in self._of_kind[EndKind.NAME] if client in end.clients]
        patterns = [pattern for pattern, _ in own if DomainName(pattern).matches_name(name)]
        narrowest = max(patterns, key=lambda pattern: (pattern == name, len(pattern)), default=None)
        return [end for pattern, end in own if pattern == narrowest]


def _at(address: str, ends: list[MatrixEnd]) -> list[MatrixEnd]:
    """Those of the ends that have this address. If the flow gives none, it may have been any of them."""
    if not address:
        return ends
    parsed = parse_address(address)
    return [end for end in ends if parsed in end.addresses]
