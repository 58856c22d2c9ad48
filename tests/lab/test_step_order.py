"""Every pair of steps of the decision, set against each other on real packets.

Random clusters seldom make two particular steps disagree about one connection, so they miss a table that has those two
in the wrong order. Here each pair gets a pod of its own. What should happen is written out below from the table in
docs/policy.md. It is not asked of `decide`, so a fault in `decide` shows too.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import pytest

from policy.ports import Protocol
from tests import manifests as m
from tests.platforms import every_platform
from watchword.analysis.ends.resolver import flow_between
from watchword.verify.expectations import Expectation
from watchword.verify.live import probe

ALLOW, SILENT, REFUSED = "allow", "deny, silent", "deny, refused"
BOTH = ["Ingress", "Egress"]
PEERS = {"meshed/peer": True, "plain/peer": False}  # and whether each is enrolled
PORT = 8080
PORTS = [{"name": protocol.lower(), "protocol": protocol, "port": PORT} for protocol in ("TCP", "UDP")]


def tier(name, action, priority=10):
    def policy(namespace):
        everyone = {"namespaces": {}}
        return m.cluster_network_policy(
            f"{namespace}-{name}-{action}".lower(),
            name,
            priority,
            subject={"namespaces": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}},
            ingress=[m.ingress(action, everyone)],
            egress=[m.egress(action, everyone)],
        )

    return policy


def network_policy(*, matches):
    peers = [{"namespaceSelector": {} if matches else m.apps("nobody")}]
    rules = {"ingress": [{"from": peers}], "egress": [{"to": peers}]}
    return lambda namespace: m.network_policy(f"{namespace}/matches-{matches}".lower(), policyTypes=BOTH, **rules)


def identity_rules(action):
    peers = [m.account(each) for each in PEERS]
    plaintext = {"allowPlaintext": True} if action == "Allow" else {}
    return {"ingress": [m.ingress(action, *peers, **plaintext)], "egress": [m.egress(action, *peers)]}


def identity(name, **spec):
    return lambda namespace: m.identity_policy(f"{namespace}/{name}", **spec)


def cluster_identity(name, **spec):
    return lambda namespace: m.cluster_identity_policy(
        f"{namespace}-{name}", subject={"namespaces": [namespace]}, **spec
    )


def annotated(access):
    return lambda namespace: m.service(f"{namespace}/{access.lower()}", {"app": "subject"}, PORTS, access)


class Answer(NamedTuple):
    """One answer of one step, and the object that makes the step give it for the pod of a namespace."""

    step: int
    name: str
    outcome: str
    document: Callable | None
    ingress_only: bool = False


ENFORCE = Answer(11, "enforce", REFUSED, None, ingress_only=True)
ANSWERS = [
    Answer(1, "admin-deny", SILENT, tier("Admin", "Deny", priority=1)),
    Answer(2, "network-miss", SILENT, network_policy(matches=False)),
    Answer(3, "cluster-deny", REFUSED, cluster_identity("deny", **identity_rules("Deny"))),
    Answer(4, "admin-allow", ALLOW, tier("Admin", "Accept")),
    Answer(5, "identity-deny", REFUSED, identity("deny", **identity_rules("Deny"))),
    Answer(6, "identity-allow", ALLOW, identity("allow", **identity_rules("Allow"))),
    Answer(6, "cluster-allow", ALLOW, cluster_identity("allow", **identity_rules("Allow"))),
    Answer(7, "isolate", REFUSED, identity("isolate", isolate=BOTH)),
    Answer(8, "network-match", ALLOW, network_policy(matches=True)),
    Answer(9, "open", ALLOW, annotated("Open"), ingress_only=True),
    Answer(9, "closed", REFUSED, annotated("Closed"), ingress_only=True),
    Answer(10, "baseline-allow", ALLOW, tier("Baseline", "Accept")),
    Answer(10, "baseline-deny", SILENT, tier("Baseline", "Deny")),
    Answer(11, "default-deny", REFUSED, cluster_identity("default", defaultDeny=BOTH)),
    ENFORCE,
]
# Two denials disagree too, if one is silent and the other refuses. An answer alone is set against the default allow.
CASES = [(each,) for each in ANSWERS] + [
    (first, second)
    for first, second in itertools.combinations(ANSWERS, 2)
    if first.step != second.step and first.outcome != second.outcome
]


def outcome(case, *, ingress, protocol):
    """The first step that answers decides. Step 2 has no answer after an Admin Allow, or if a NetworkPolicy matches."""
    answers = [each for each in case if ingress or not each.ingress_only]
    if any(each.step in (4, 8) for each in answers):
        answers = [each for each in answers if each.step != 2]
    found = answers[0].outcome if answers else ALLOW
    return SILENT if found == REFUSED and protocol is Protocol.UDP else found


def wrong_outcomes(site, cases, *, enrolled):
    """Apply each case in its namespace, and try its pod with each peer and protocol, in both directions."""
    documents = [m.namespace("meshed", "audit"), *(m.pod(each, "node-a") for each in PEERS)]
    for namespace, case in cases.items():
        mesh = "enforce" if ENFORCE in case else "audit" if enrolled else None
        documents += [m.namespace(namespace, mesh), m.pod(f"{namespace}/subject", "node-b")]
        documents += [each.document(namespace) for each in case if each.document]
    site.apply(*documents)

    expectations, wanted = [], []
    for (namespace, case), peer, protocol, ingress in itertools.product(
        cases.items(), PEERS, (Protocol.TCP, Protocol.UDP), (True, False)
    ):
        ends = (peer, f"{namespace}/subject") if ingress else (f"{namespace}/subject", peer)
        expected = outcome(case, ingress=ingress, protocol=protocol)
        mtls = enrolled and PEERS[peer] and protocol is Protocol.TCP
        flow = flow_between(site.cluster, *ends, protocol, PORT)
        expectations.append(Expectation(0, *ends, flow, expected == ALLOW, mtls))
        wanted.append(expected if expected != ALLOW else "allow, mTLS" if mtls else "allow, no mTLS")
    return [
        f"{each.source} -> {each.destination} {each.flow.protocol}: {result.found}; expected {expected}"
        for each, result, expected in zip(
            expectations, probe(site.lab, site.cluster, expectations), wanted, strict=True
        )
        if result.found != expected
    ]


@pytest.mark.parametrize(
    ("datapath", "enrolled"),
    [
        pytest.param(None, False, id="default-not enrolled"),
        pytest.param(None, True, id="default-enrolled"),
        pytest.param("redirect", False, id="redirect-not enrolled", marks=every_platform),
        pytest.param("redirect", True, id="redirect-enrolled"),
    ],
)
def test_where_two_steps_disagree_the_earlier_one_decides(new_site, enrolled, datapath):
    site = new_site(datapath=datapath)
    cases = {"-v-".join(each.name for each in case): case for case in CASES if enrolled or ENFORCE not in case}
    assert wrong_outcomes(site, dict.fromkeys(cases, ()), enrolled=enrolled) == []  # With no policy, all probes pass.
    assert wrong_outcomes(site, cases, enrolled=enrolled) == []
