"""Loads the cases of `watchword verify`, and checks them offline, with no packets."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from policy.cluster import Cluster
from policy.decide import Decision
from policy.objects import Mesh
from watchword.analysis.ends.resolver import EndResolver
from watchword.analysis.named_accounts import accounts_among, accounts_without_pods, doubts_about, with_accounts
from watchword.analysis.placement import enrol_every_namespace
from watchword.analysis.snapshot import Snapshot
from watchword.errors import WatchwordError
from watchword.sources.files import FileFinding, Manifest
from watchword.verify.expectations import Expectation, read_expectations

EXPECTATIONS_NAME = "expect.tsv"


class Case(NamedTuple):
    """A cluster's manifests, and the verdicts that are expected in it."""

    name: str
    manifests: list[Manifest]
    cluster: Cluster
    expectations: list[Expectation]
    left_out: Sequence[FileFinding] = ()  # what the snapshot has left out
    doubts: Sequence[FileFinding] = ()  # about the ServiceAccounts with no pods that the table names

    @classmethod
    def load(cls, snapshot: Snapshot, table: str, namespace: str, mesh: Mesh) -> Self:
        """Read the expectations in the file `table`. If `mesh` enrols, every namespace is first given that mode."""
        left_out, accounts = snapshot.left_out, accounts_without_pods(snapshot)
        snapshot = with_accounts(snapshot, accounts)
        if mesh:
            snapshot = Snapshot(enrol_every_namespace(snapshot.given, mesh), snapshot.installation, snapshot.manifests)
        cluster = snapshot.cluster
        ends = EndResolver(cluster, snapshot.workloads, namespace, snapshot.exposed_services)
        expectations = read_expectations(table, cluster, ends)
        named = accounts_among((end for row in expectations for end in (row.source, row.destination)), accounts)
        return cls(table, snapshot.manifests, cluster, expectations, left_out, list(doubts_about(named, snapshot)))

    @property
    def rows(self) -> int:
        return len({expectation.line for expectation in self.expectations})

    @property
    def unprobed_lines(self) -> list[int]:
        return sorted({expectation.line for expectation in self.expectations if not expectation.can_be_probed})


class Result(NamedTuple):
    """The outcome of checking one expectation."""

    expectation: Expectation
    decision: Decision  # what the policies say
    found: str  # what was found, in words for the report
    matches: bool


def case_folders(folder: str) -> list[Path]:
    """The folder if it is a case, else the cases below it."""
    if not Path(folder).is_dir():
        raise WatchwordError(f"{folder} is not a folder; for single files, write -f PATH --expect FILE")
    if Path(folder, EXPECTATIONS_NAME).exists():
        return [Path(folder)]
    found = sorted(file.parent for file in Path(folder).rglob(EXPECTATIONS_NAME))
    if found:
        return found
    raise WatchwordError(f"{folder} holds no {EXPECTATIONS_NAME}")


def describe(allowed: bool, mtls: bool | None) -> str:
    """A verdict in words. `mtls` is None if it is not known or not stated."""
    if not allowed:
        return "deny"
    return "allow" + {None: "", True: ", mTLS", False: ", no mTLS"}[mtls]


def verify_offline(case: Case) -> list[Result]:
    results = []
    for expected in case.expectations:
        decision = expected.decision(case.cluster)
        mtls = expected.flow.mtls
        matches = decision.allowed == expected.allowed and (not decision.allowed or expected.mtls in (None, mtls))
        results.append(Result(expected, decision, describe(decision.allowed, mtls), matches))
    return results
