"""Reads Istio's PeerAuthentications.

A pod's mode comes from the oldest policy that selects it, or else from its namespace's, or else from the mesh's. The
mode UNSET passes the question on to the next of these. Only STRICT denies anything: it denies plaintext.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from policy import spans
from policy.ports import PortRange, Protocol
from policy.readers.field import Field
from policy.readers.values import read_selector
from policy.spans import Spans
from watchword.analysis.importer.engines.fields import by_age, place_of, read_number, unless_contested
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.model import ForeignRule, PodTest, RuleChain, RuleEffect, is_plaintext
from watchword.analysis.importer.regions import TCP, slots_of
from watchword.sources.files import FileFinding
from watchword.sources.foreign import ForeignObject

_MODES = {mode: mode for mode in ("UNSET", "DISABLE", "PERMISSIVE", "STRICT")}


class Authentication(NamedTuple):
    """What the PeerAuthentications come to."""

    chain: RuleChain
    disabled: list[ForeignRule]  # the pods and ports on which no client has an identity
    left_out: list[FileFinding]


def read_authentication(
    policies: Sequence[ForeignObject], inventory: Inventory, root_namespace: str, in_mesh: PodTest, *, ambient: bool
) -> Authentication:
    left_out, disabled = [], []
    # By tier and namespace, the policies in order of age.
    rivals: dict[tuple[int, str], list[tuple[ForeignObject, PodTest]]] = {}
    for found in by_age(policies):
        spec, namespace = found.spec.mapping("selector", "mtls", "portLevelMtls"), found.ref.namespace
        selector = read_selector(spec["selector"].mapping("matchLabels"))
        if selector.requirements and namespace == root_namespace:
            message = "is in the root namespace, where Istio ignores a selector's policy, so it is left out"
            left_out.append(found.finding(spec["selector"].path, message))
            continue
        if spec["portLevelMtls"].value and not selector.requirements:
            spec["portLevelMtls"].error("needs a selector, or Istio refuses it; add one")
        tier = 0 if selector.requirements else 2 if namespace == root_namespace else 1
        subject = in_mesh if tier == 2 else inventory.selected_by(selector, namespace)
        rivals.setdefault((tier, namespace), []).append((found, subject))

    tiers: list[list[ForeignRule]] = [[], [], []]
    for (tier, namespace), ranked in rivals.items():
        for index, (found, selected) in enumerate(ranked):
            # Sidecars break a tie in age by name, but ambient mode does not.
            subject = unless_contested(
                selected, [test for other, test in ranked[index + 1 :] if other.created == found.created]
            )
            for field, mode, slots in _modes(found.spec):
                place, within = place_of(found, field), None if tier == 2 else namespace
                if mode == "STRICT":
                    tiers[tier].append(ForeignRule(place, RuleEffect.DENY, within, subject, is_plaintext, slots))
                # In ambient mode, a port's DISABLE does not lift a STRICT that the workload inherits.
                inherits = mode == "UNSET" or (ambient and mode == "DISABLE" and _mode(found.spec["mtls"]) == "UNSET")
                effect = RuleEffect.PASS if inherits else RuleEffect.EXEMPT
                tiers[tier].append(ForeignRule(place, effect, within, subject, slots=slots))
                if mode == "DISABLE":
                    disabled.append(tiers[tier][-1])
                    message = "turns mTLS off, which Watchword cannot, so only what plaintext may do is allowed there"
                    left_out.append(place.finding(message))
    return Authentication(RuleChain(tiers), disabled, left_out)


def _modes(spec: Field) -> Iterator[tuple[Field, str, Spans]]:
    """The mode of each port that has one of its own, and then that of the other ports."""
    others = TCP
    for key, entry in spec["portLevelMtls"].entries().items():
        number, mode = read_number(Field(key, entry.path, spec)), _mode(entry)
        if mode != "UNSET":
            slots = slots_of([PortRange(Protocol.TCP, number, number)])
            others = spans.subtract(others, slots)
            yield entry, mode, slots
    yield spec["mtls"], _mode(spec["mtls"]), others


def _mode(mtls: Field) -> str:
    return mtls.mapping("mode")["mode"].choice(_MODES, "UNSET")
