"""One import, from the objects that were read to the text that is printed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from policy.addresses import Network
from policy.flow import Direction
from policy.objects import Ref, TrustDomain
from policy.readers.field import FieldPath
from watchword.analysis.importer.engines.calico import read_calico
from watchword.analysis.importer.engines.cilium import read_cilium
from watchword.analysis.importer.engines.istio import read_istio
from watchword.analysis.importer.engines.kubernetes import NativePolicies
from watchword.analysis.importer.engines.linkerd import read_linkerd
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.name_planner import NamePlanner
from watchword.analysis.importer.peer_classes import PeerClasses
from watchword.analysis.importer.planner import Planner
from watchword.analysis.importer.report import ImportReport
from watchword.analysis.importer.writer import PolicyWriter, comment
from watchword.sources.files import BadFilesError, FileFinding, Manifest
from watchword.sources.foreign import ForeignObject
from watchword.sources.foreign_kinds import PolicyEngine
from watchword.wording import some_of


class ImportOptions(NamedTuple):
    """The settings of an import. Where one is None, the engine's own settings in the input say, or else its default."""

    trust_domain: str
    pod_networks: Sequence[Network] = ()
    audit: bool = False
    istio_root_namespace: str | None = None
    linkerd_default_policy: str | None = None


class ImportResult(NamedTuple):
    """The result of an import."""

    policies: list[str]  # each is a YAML document
    inexact: list[FileFinding]
    remarks: list[str]  # what was assumed, and what the reader must know

    def text(self) -> str:
        header = [*map(comment, self.remarks), *(comment(f"INEXACT: {finding}") for finding in self.inexact)]
        return "".join(f"{line}\n" for line in (*header, *(f"---\n{policy}" for policy in self.policies)))


def translate(
    manifests: Sequence[Manifest],
    foreign: Sequence[ForeignObject],
    locate: Callable[[Ref, FieldPath, str], FileFinding],
    options: ImportOptions,
) -> ImportResult:
    """`locate` makes a finding about one of `manifests`. Raises BadFilesError if a foreign object has an error."""
    _check(foreign)
    inventory = Inventory(manifests, options.trust_domain, options.pod_networks)
    inventory.existing.update(found.ref.namespace for found in foreign if found.ref.namespace)
    native = NativePolicies(inventory, locate)
    of = {engine: [found for found in foreign if found.engine is engine] for engine in PolicyEngine}
    readings = [
        read_istio(of[PolicyEngine.ISTIO], inventory, locate, options.istio_root_namespace),
        read_linkerd(of[PolicyEngine.LINKERD], inventory, locate, options.linkerd_default_policy),
        read_calico(of[PolicyEngine.CALICO], inventory, native),
        read_cilium(of[PolicyEngine.CILIUM], inventory, native),
    ]
    _check(foreign)
    chains = [chain for reading in readings for chain in reading.chains]
    rules = [rule for chain in chains for rule in chain.rules()]
    remarks = [remark for reading in readings for remark in reading.remarks]
    if inventory.address_sets and not inventory.knows_pod_addresses:
        remarks.append("Pods are taken to have private addresses. Use --pod-network to say which they have.")
    native_chains = native.chains()

    classes = PeerClasses(inventory)
    report = ImportReport(classes, rules)
    plans = []
    for direction in Direction:
        planner = Planner(chains, native_chains, classes, direction, report)
        own_plans = list(planner.plans(inventory.existing))
        if any(rule.names and rule.direction is direction for rule in rules):
            NamePlanner(planner, own_plans, classes, report).add_rules()
        plans += own_plans
    policies = list(PolicyWriter(report, audit=options.audit).policies(plans))
    if report.without_icmp:
        names = some_of(list(report.without_icmp))
        remarks.append(
            f"ICMP is denied to or from {names}, where the original leaves it open. No rule can name it alone."
        )

    inexact = {*report.findings(), *(finding for reading in readings for finding in reading.left_out)}
    ordered = sorted(inexact, key=lambda finding: (finding.file, finding.line or 0, str(finding)))
    return ImportResult(policies, ordered, remarks + (_cautions(inventory) if policies else []))


def _check(foreign: Sequence[ForeignObject]) -> None:
    errors = [error for found in foreign for error in found.errors()]
    if errors:
        raise BadFilesError(sorted(errors, key=lambda error: (error.file, error.line or 0)))


def _cautions(inventory: Inventory) -> list[str]:
    """What else in the input can make the imported policies allow more than the original."""
    cautions = ["These policies fit the workloads in the input. Import again when labels or ServiceAccounts change."]
    own = [f"{policy.ref.kind} {policy.ref}" for policy in inventory.own_policies()]
    if own:
        cautions.append(f"The Allows below add up with those of Watchword's other policies: {some_of(own)}.")
    shared = inventory.objects.get(Ref("TrustDomain", "", inventory.trust_domain))
    if isinstance(shared, TrustDomain) and shared.networks.size:
        cautions.append(f"The peers below also match the same identities in the networks of TrustDomain {shared.ref}.")
    return cautions
