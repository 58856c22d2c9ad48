"""The connections that one state of a cluster allows."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from policy.decide import Decision
from watchword.analysis.ambient_paths import AmbientPath
from watchword.analysis.matrix.evaluator import PortVerdicts
from watchword.analysis.matrix.grid import BothDirections, PairResult, pair_result
from watchword.analysis.matrix.ports import PortSet


class PairDecision(NamedTuple):
    """The answers of both directions for some set of ports."""

    decision: Decision
    audited: Decision  # the decision if everything in audit mode were enforced
    mtls: bool
    ambient: AmbientPath | None = None

    def fields(self) -> dict[str, object]:
        """As JSON output shows it."""
        direction, answer = self.audited.decisive
        return {
            "mtls": self.mtls,
            "ambient": self.ambient,
            "egress": self.decision.egress.fields(),
            "ingress": self.decision.ingress.fields(),
            "audit": None if answer.allowed else {"direction": direction, **answer.fields()},
        }


def allowed(crossing: BothDirections) -> PairResult[PairDecision]:
    """The ports on which a pair can connect, by the decision that allows them. `crossing` is the pair's verdicts."""
    if all(egress.shut or ingress.shut for _, egress, ingress in crossing):
        return ()
    found = {version: defaultdict[PairDecision, PortSet](PortSet) for version, _, _ in crossing}
    for version, egress, ingress in crossing:
        for pair, ports in pair_decisions(egress, ingress):
            if pair.decision.allowed:
                found[version][pair] |= ports
    return pair_result(found)


def pair_decisions(egress: PortVerdicts, ingress: PortVerdicts) -> Iterator[tuple[PairDecision, PortSet]]:
    """Combine the two directions: each distinct decision, with the ports on which it holds."""
    for out, sent in egress.parts:
        for into, received in ingress.parts:
            ports = sent & received
            if ports:
                decision, audited = Decision(out.answer, into.answer), Decision(out.audited, into.audited)
                yield PairDecision(decision, audited, into.mtls, into.ambient), ports
