"""A case is some manifests and what is expected of them. A result is what one expectation came to."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from policy.cluster import Cluster
from policy.decide import Decision, decide_both
from policy.objects import Mesh
from watchword.errors import WatchwordError
from watchword.placement import enrol_every_namespace, place
from watchword.sources.files import Finding, Manifest, Manifests, objects_of
from watchword.verify.expectations import Expectation, read_expectations

EXPECTATIONS_NAME = "expect.tsv"


class Case(NamedTuple):
    name: str
    manifests: list[Manifest]
    cluster: Cluster
    expectations: list[Expectation]
    warnings: list[Finding]

    @classmethod
    def load(cls, paths: Sequence[str], expectations: str, namespace: str, trust_domain: str, mesh: Mesh) -> Self:
        files = Manifests(paths, namespace)
        manifests = place(enrol_every_namespace(files.checked(), mesh) if mesh else files.checked())
        cluster = Cluster(objects_of(manifests), trust_domain)
        return cls(expectations, manifests, cluster, read_expectations(expectations, cluster), files.warnings)


class Result(NamedTuple):
    expectation: Expectation
    decision: Decision
    found: str
    matches: bool


def case_folders(folder: str) -> list[Path]:
    """The folder if it is a case, else the cases below it."""
    if not Path(folder).is_dir():
        raise WatchwordError(f"{folder} is not a folder; for single files, write -f PATH --expect FILE")
    if Path(folder, EXPECTATIONS_NAME).exists():
        return [Path(folder)]
    if found := sorted(file.parent for file in Path(folder).rglob(EXPECTATIONS_NAME)):
        return found
    raise WatchwordError(f"{folder} holds no {EXPECTATIONS_NAME}")


def describe(allowed: bool, mtls: bool | None) -> str:
    if not allowed:
        return "deny"
    return "allow" + {None: "", True: ", mTLS", False: ", no mTLS"}[mtls]


def verify_offline(case: Case) -> list[Result]:
    results = []
    for expected in case.expectations:
        decision = decide_both(case.cluster, expected.flow)
        mtls = expected.flow.mtls
        matches = decision.allowed == expected.allowed and (not decision.allowed or expected.mtls in (None, mtls))
        results.append(Result(expected, decision, describe(decision.allowed, mtls), matches))
    return results
