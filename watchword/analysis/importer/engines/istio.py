"""Reads Istio's AuthorizationPolicies, and puts them together with its PeerAuthentications.

Istio denies a connection if a CUSTOM policy's provider refuses it or a DENY policy matches. Otherwise it allows it if
an ALLOW policy matches, or if no ALLOW policy selects the pod. All of this concerns only TCP into a pod.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from policy.objects import Namespace, OtherMesh
from policy.readers.field import Field
from policy.readers.values import read_selector
from policy.selectors import Labels
from watchword.analysis.importer.engines.fields import of_kind, place_of
from watchword.analysis.importer.engines.istio_authentication import read_authentication
from watchword.analysis.importer.engines.istio_mesh import IstioIdentities, egress_limits, read_settings
from watchword.analysis.importer.engines.istio_rules import IstioRule
from watchword.analysis.importer.engines.istio_waypoints import PolicyTarget, Waypoints
from watchword.analysis.importer.engines.membership import Locate, mesh_members, opted_out
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.model import (
    Counterpart,
    ForeignRule,
    PeerTest,
    PodTest,
    Reading,
    RuleChain,
    RuleEffect,
    Truth,
    all_of,
)
from watchword.analysis.importer.regions import TCP, common
from watchword.sources.files import FileFinding
from watchword.sources.foreign import ForeignObject
from watchword.wording import some_of

_ACTIONS = {action: action for action in ("ALLOW", "DENY", "CUSTOM", "AUDIT")}
_TRUE = ("1", "t", "T", "true", "True", "TRUE")  # as Go reads a boolean
_ORDER = (RuleEffect.DENY, RuleEffect.ALLOW, RuleEffect.ISOLATE)


def read_istio(
    objects: Sequence[ForeignObject], inventory: Inventory, locate: Locate, root_namespace: str | None
) -> Reading:
    policies = of_kind(objects, "AuthorizationPolicy", "PeerAuthentication")
    left_out = list(egress_limits(objects))
    if not policies:
        return Reading([], left_out, [])
    settings = read_settings(objects, inventory.trust_domain, root_namespace)
    root, namespaces = settings.root_namespace, {found.ref.namespace for found in policies}
    in_mesh, outside = mesh_members(inventory, "Istio", _is_marked, namespaces)
    authentications = of_kind(policies, "PeerAuthentication")
    authentication = read_authentication(authentications, inventory, root, in_mesh, ambient=_has_ztunnel(inventory))
    identities = IstioIdentities(inventory, settings)
    authorization = _Authorization(inventory, identities, root, in_mesh)
    for found in of_kind(policies, "AuthorizationPolicy"):
        authorization.read(found)

    chains = [authentication.chain, *authorization.chains()]
    chains += (_without_identities(authorization.own_rules(), disabled) for disabled in authentication.disabled)
    rules = [rule for chain in chains for rule in chain.rules()]
    left_out += opted_out(inventory, rules, locate, _has_no_proxy, "traffic.sidecar.istio.io/excludeInboundPorts")
    remarks = [
        f"Istio's root namespace is {root}, and its trust domain {settings.trust_domain}.",
        *(outside if root in namespaces else ()),
    ]
    if identities.doubtful_domains:
        names = some_of(sorted(identities.doubtful_domains))
        remarks.append(f"{names} may be Istio's own trust domain. Add its mesh config, or use --trust-domain.")
    return Reading(chains, left_out + authentication.left_out + authorization.left_out, remarks)


def _is_marked(labels: Labels, annotations: Labels) -> bool:
    return (
        labels.get("istio.io/dataplane-mode") == "ambient"
        or labels.get("istio-injection") == "enabled"
        or "true" in (labels.get("sidecar.istio.io/inject"), annotations.get("sidecar.istio.io/inject"))
        or any(key in labels for key in ("istio.io/rev", "istio", "gateway.istio.io/managed"))
        or any(key in annotations for key in ("sidecar.istio.io/status", "ambient.istio.io/redirection"))
    )


def _has_no_proxy(labels: Labels, annotations: Labels) -> bool:
    """A gateway opts out too, since it is a proxy itself. It has one of Istio's other marks."""
    injection = labels.get("sidecar.istio.io/inject", annotations.get("sidecar.istio.io/inject"))
    opts_out = injection == "false" or labels.get("istio.io/dataplane-mode") == "none"
    return opts_out and not _is_marked(labels, annotations)


def _has_ztunnel(inventory: Inventory) -> bool:
    namespaces = (found for found in inventory.objects.values() if isinstance(found, Namespace))
    return any(namespace.other_mesh is OtherMesh.ISTIO_AMBIENT for namespace in namespaces) or any(
        (pod.labels or {}).get("istio.io/dataplane-mode") == "ambient"
        or "ambient.istio.io/redirection" in pod.annotations
        for pod in inventory.pods
    )


class _Authorization:
    """Collects the rules of the AuthorizationPolicies."""

    def __init__(self, inventory: Inventory, identities: IstioIdentities, root: str, in_mesh: PodTest) -> None:
        self.left_out: list[FileFinding] = []
        self._inventory, self._identities, self._root, self._in_mesh = inventory, identities, root, in_mesh
        self._waypoints, self._ambient = Waypoints(inventory), _has_ztunnel(inventory)
        self._known_waypoints = [Counterpart(pod, mtls=True) for pod in self._waypoints.known()]
        self._rules = defaultdict[tuple[str, ...], list[ForeignRule]](list)  # by PolicyTarget.waypoint

    def own_rules(self) -> list[ForeignRule]:
        """The rules that the pods' own proxies enforce."""
        return _in_order(self._rules[()])

    def chains(self) -> Iterator[RuleChain]:
        for waypoint, rules in self._rules.items():
            exempt = []
            if waypoint and rules:  # what comes from the waypoint has passed its policies there
                exempt = [replace(rules[0], effect=RuleEffect.EXEMPT, peers=self._from_waypoint, slots=TCP, doubt="")]
            yield RuleChain([exempt + _in_order(rules)])

    def read(self, found: ForeignObject) -> None:
        spec = found.spec.mapping("selector", "targetRef", "targetRefs", "action", "provider", "rules")
        action = spec["action"].choice(_ACTIONS, "ALLOW")
        dry_run = found.metadata["annotations"]["istio.io/dry-run"]
        if dry_run.value in _TRUE or dry_run.value is True:
            self._leave_out(found, dry_run, "makes Istio only log this policy's verdicts, so the policy is left out")
            return
        if action == "AUDIT":
            self._leave_out(found, spec["action"], "is AUDIT, which only logs requests, so the policy is left out")
            return
        effect = RuleEffect.ALLOW if action == "ALLOW" else RuleEffect.DENY
        namespace = found.ref.namespace
        read = [
            (field, IstioRule(field, namespace, self._identities, self._inventory, ambient=self._ambient))
            for field in spec["rules"].items()
        ]
        for target in self._targets(found):
            bare = ForeignRule(place_of(found, spec), RuleEffect.ISOLATE, target.namespace, target.subject)
            bare = replace(bare, slots=target.slots, named_ports=target.named_ports)
            rules = self._rules[target.waypoint]
            rules += [bare] if effect is RuleEffect.ALLOW else []
            for field, rule in read:
                doubt = "is decided by an external provider" if action == "CUSTOM" else rule.doubt
                made = replace(bare, place=place_of(found, field), effect=effect, peers=rule.peers, doubt=doubt)
                if rule.slots != TCP and target.maps_ports:
                    rules.append(replace(made, doubt=doubt or "names ports that the waypoint may translate"))
                else:
                    rules.append(replace(made, slots=common(made.slots, rule.slots)))
        for field, rule in read:
            if effect is RuleEffect.ALLOW and any(test(peer) for test in rule.named for peer in self._known_waypoints):
                message = "allows a waypoint, and the import allows only that; add Allows for the clients that used it"
                self._leave_out(found, field, message)

    def _targets(self, found: ForeignObject) -> Iterator[PolicyTarget]:
        spec, namespace = found.spec, found.ref.namespace
        references = spec["targetRefs"].items() or [field for field in [spec["targetRef"]] if field.present]
        selector = read_selector(spec["selector"].mapping("matchLabels"))
        if not references:
            within = None if namespace == self._root else namespace
            yield PolicyTarget(within, all_of([self._in_mesh, self._inventory.selected_by(selector, within)]))
        elif selector.requirements:
            spec["selector"].error("cannot go with targetRefs; remove one of them")
        for reference in references:
            target = self._waypoints.target(reference, namespace)
            if target is None:
                self._leave_out(found, reference, "is a target that has no pods, so nothing enforces the policy for it")
                continue
            if target.waypoint:
                message = "may be enforced by a waypoint, so it is applied to the pods behind that, besides their own"
                self._leave_out(found, reference, message)
            yield target

    def _from_waypoint(self, peer: Counterpart) -> Truth:
        return self._waypoints.is_waypoint(peer.pod) if peer.pod and peer.mtls else Truth.NO

    def _leave_out(self, found: ForeignObject, field: Field, message: str) -> None:
        self.left_out.append(found.finding(field.path, message))


def _in_order(rules: Sequence[ForeignRule]) -> list[ForeignRule]:
    return sorted(rules, key=lambda rule: _ORDER.index(rule.effect))


def _without_identities(rules: Sequence[ForeignRule], disabled: ForeignRule) -> RuleChain:
    """The same rules again where mTLS is off. Istio sees no identity there, even for a client that has one."""

    def in_plaintext(test: PeerTest) -> PeerTest:
        return lambda peer: test(replace(peer, mtls=False))

    tier = [
        replace(
            rule,
            namespace=rule.namespace or disabled.namespace,
            subject=all_of([disabled.subject, rule.subject]),
            peers=in_plaintext(rule.peers),
            slots=common(rule.slots, disabled.slots),
        )
        for rule in rules
        if None in (rule.namespace, disabled.namespace) or rule.namespace == disabled.namespace
    ]
    return RuleChain([tier])
