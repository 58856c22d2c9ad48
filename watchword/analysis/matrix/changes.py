"""How the connections of one state of a cluster differ from those of another."""

from collections import defaultdict
from enum import StrEnum
from typing import NamedTuple

from policy.decide import Answer
from policy.flow import Direction
from watchword.analysis.ambient_paths import AmbientPath
from watchword.analysis.matrix.connections import PairDecision, pair_decisions
from watchword.analysis.matrix.grid import BothDirections, PairResult, pair_result
from watchword.analysis.matrix.ports import EVERY_PORT, PortSet


class Effect(StrEnum):
    """What a change does to a connection."""

    OPENS = "opens"
    CLOSES = "closes"
    LOSES_MTLS = "loses-mtls"
    GAINS_MTLS = "gains-mtls"


class VerdictChange(NamedTuple):
    """How the connections between two ends change, on some set of ports."""

    effect: Effect
    # The direction that makes the difference, and its answer in each state. A state that lacks either end has no
    # answer. All three are None if only mTLS changes.
    direction: Direction | None = None
    before: Answer | None = None
    after: Answer | None = None
    ambient_before: AmbientPath | None = None
    ambient_after: AmbientPath | None = None

    def fields(self) -> dict[str, object]:
        """As JSON output shows it."""
        before, after = (answer and answer.fields() for answer in (self.before, self.after))
        ambient = {"before": self.ambient_before, "after": self.ambient_after}
        return {
            "change": self.effect,
            "direction": self.direction,
            "before": before,
            "after": after,
            "ambient": ambient,
        }


def changed(old: BothDirections, new: BothDirections) -> PairResult[VerdictChange]:
    """The ports on which a pair's connections differ between the two states, by how they differ."""
    if old == new:
        return ()
    found = {version: defaultdict[VerdictChange, PortSet](PortSet) for version, _, _ in (*old, *new)}
    for version, changes in found.items():
        afterwards = _decisions(new, version)
        for before, old_ports in _decisions(old, version):
            for after, new_ports in afterwards:
                if (ports := old_ports & new_ports) and (change := _change(before, after)):
                    changes[change] |= ports
    return pair_result(found)


def _decisions(verdicts: BothDirections, version: int) -> list[tuple[PairDecision | None, PortSet]]:
    """The decisions for one IP version. If the pair does not exist in that version, None for every port."""
    for shared_version, egress, ingress in verdicts:
        if shared_version == version:
            return list(pair_decisions(egress, ingress))
    return [(None, EVERY_PORT)]


def _change(before: PairDecision | None, after: PairDecision | None) -> VerdictChange | None:
    was_open, is_open = (bool(pair and pair.decision.allowed) for pair in (before, after))
    paths = [pair.ambient if pair else None for pair in (before, after)]
    if was_open != is_open:
        denial = after if was_open else before
        direction = denial.decision.decisive[0] if denial else Direction.INGRESS
        effect = Effect.OPENS if is_open else Effect.CLOSES
        return VerdictChange(effect, direction, _answer(before, direction), _answer(after, direction), *paths)
    if is_open and before and after and before.mtls != after.mtls:
        return VerdictChange(Effect.GAINS_MTLS if after.mtls else Effect.LOSES_MTLS, None, None, None, *paths)
    return None


def _answer(pair: PairDecision | None, direction: Direction) -> Answer | None:
    if pair is None:
        return None
    return pair.decision.egress if direction is Direction.EGRESS else pair.decision.ingress
