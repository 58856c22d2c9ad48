import itertools

import pytest

from policy.decide import decide, decide_both, is_silent
from policy.flow import Direction
from policy.ports import Protocol
from tests import manifests as m
from tests.random_clusters import NAMESPACES, RandomCluster
from watchword.analysis.ends.resolver import flow_between

PODS = [m.pod("a/web", "node-a"), m.pod("b/db", "node-b")]
EVERY_POD = {"namespaces": {}}
ALLOW, DENY = m.ingress("Allow", m.ANYONE), m.ingress("Deny", m.ANYONE)

# Manifests that give each answer for a/web -> b/db, in the order of the decision. test_steps.py checks the same order
# on the rule model, so these check that each API is read into the right place in it.
STEPS = [
    (m.admin_policy("deny", 1, ingress=[m.ingress("Deny", EVERY_POD)]), ("deny", "admin", "deny")),
    (m.network_policy("b/isolate"), ("deny", "network-policy", "b/isolate")),
    (m.cluster_identity_policy("deny", ingress=[DENY]), ("deny", "cluster-identity", "deny")),
    (m.admin_policy("allow", 2, ingress=[m.ingress("Allow", EVERY_POD)]), ("allow", "admin", "allow")),
    (m.identity_policy("b/deny", ingress=[DENY]), ("deny", "identity", "b/deny")),
    (m.cluster_identity_policy("allow", ingress=[ALLOW]), ("allow", "cluster-identity", "allow")),
    (m.identity_policy("b/isolate", isolate=["Ingress"]), ("deny", "identity", "b/isolate")),
    (m.network_policy("b/allow", ingress=[{}]), ("allow", "network-policy", "b/allow")),
    (m.namespace("b", access="Closed"), ("deny", "annotation", "b")),
    (m.baseline_policy(ingress=[m.ingress("Allow", EVERY_POD)]), ("allow", "baseline", "default")),
    (m.cluster_identity_policy("default", defaultDeny=["Ingress"]), ("deny", "default", "default")),
]


def ingress(*documents, source="a/web", port=80, protocol="TCP"):
    answer = m.decision([*PODS, *documents], source, "b/db", port, protocol).ingress
    return answer.verdict, answer.step, answer.policy and str(answer.policy)


@pytest.mark.parametrize(("earlier", "later"), list(itertools.combinations_with_replacement(range(1, 12), 2)))
def test_the_earlier_step_answers(earlier, later):
    # NetworkPolicy isolation, the second, is lifted where the Admin tier allows or a NetworkPolicy matches.
    answering = later if (earlier, later) in ((2, 4), (2, 8)) else earlier
    assert ingress(STEPS[later - 1][0], STEPS[earlier - 1][0]) == STEPS[answering - 1][1]


@pytest.mark.parametrize("step", [1, 2, 3, 5, 7, 9, 11])
def test_only_upstreams_denials_are_silent(step):
    cluster = m.cluster_of(*PODS, STEPS[step - 1][0])
    flow = flow_between(cluster, "a/web", "b/db", Protocol.TCP, 80)
    assert is_silent(decide(cluster, flow, Direction.INGRESS), flow, Direction.INGRESS) == (step <= 2)


def test_a_pod_and_its_node_come_before_every_step():
    denials = [STEPS[step][0] for step in (0, 1, 2)]
    host_pod = m.pod("a/host", "node-b", host=True)
    assert ingress(*denials, source="b/db") == ("allow", "self", None)
    assert ingress(*denials, source="node-b") == ingress(*denials, host_pod, source="a/host") == ("allow", "node", None)
    assert ingress(*denials, source="node-a")[0] == "deny"


@pytest.mark.parametrize(
    ("on_namespace", "on_account", "verdict", "mtls"),
    [
        (None, None, "allow", False),
        ("audit", None, "allow", True),
        ("audit", "enforce", "deny", True),
        ("enforce", "disabled", "deny", True),
        ("disabled", "audit", "allow", True),
    ],
)
def test_a_service_account_can_only_tighten(on_namespace, on_account, verdict, mtls):
    cluster = m.cluster_of(
        *PODS,
        m.namespace("a", "audit"),
        m.namespace("b", on_namespace),
        m.service_account("b/db", on_account or "disabled"),
    )
    flow = flow_between(cluster, "a/web", "b/db", Protocol.TCP, 80)
    assert (decide_both(cluster, flow).ingress.verdict, flow.mtls) == (verdict, mtls)


@pytest.mark.parametrize(
    "peer",
    [
        m.account("a/web"),
        {"namespace": "a"},
        {"spiffeID": "spiffe://cluster.local/ns/a/sa/web"},
        {"trustDomain": "cluster.local"},
    ],
)
def test_an_identity_needs_its_certificate_only_to_be_allowed_in_on_tcp(peer):
    def verdict(rule, *more, protocol="TCP"):
        return ingress(m.namespace("b", "enforce"), m.identity_policy("b/p", ingress=rule), *more, protocol=protocol)[0]

    allow = m.ingress("Allow", peer)
    assert verdict([allow]) == "deny"
    assert verdict([allow], m.namespace("a", "audit")) == "allow"
    assert verdict([allow], protocol="UDP") == "allow"
    assert verdict([allow | {"allowPlaintext": True}]) == "allow"
    assert verdict([ALLOW, m.ingress("Deny", peer)]) == "deny"
    assert verdict([ALLOW | {"exceptFrom": [peer]}]) == "deny"
    assert verdict([ALLOW, DENY | {"exceptFrom": [peer]}]) == "allow"


@pytest.mark.parametrize(
    ("peer", "matched"),
    [
        ({"cidr": "0.0.0.0/0"}, {"node-a", "203.0.113.9"}),
        ({"group": "Anonymous"}, {"node-a", "203.0.113.9"}),
        ({"group": "Nodes"}, {"node-a"}),
        ({"group": "Plaintext"}, {"node-a", "203.0.113.9", "c/plain"}),
        ({"trustDomain": "other.example"}, set()),
    ],
)
def test_who_each_peer_is(peer, matched):
    meshed = [m.namespace("a", "audit"), m.namespace("b", "audit"), m.pod("c/plain")]
    policy = m.identity_policy("b/p", ingress=[m.ingress("Deny", peer)])
    sources = ("a/web", "c/plain", "node-a", "203.0.113.9")
    assert {source for source in sources if ingress(*meshed, policy, source=source)[0] == "deny"} == matched


def test_audit_changes_nothing_and_reports_both_ways():
    def verdicts(*documents):
        cluster = m.cluster_of(*PODS, *documents)
        flow = flow_between(cluster, "a/web", "b/db", Protocol.TCP, 80)
        return [decide(cluster, flow, Direction.INGRESS, audit=audit).verdict for audit in (False, True)]

    assert verdicts(m.namespace("b", "audit")) == ["allow", "deny"]
    assert verdicts(m.identity_policy("b/p", mode="Audit", ingress=[DENY])) == ["allow", "deny"]
    assert verdicts(m.namespace("b", "enforce"), m.identity_policy("b/p", mode="Audit", ingress=[ALLOW])) == [
        "deny",
        "allow",
    ]


def test_the_admin_kinds_merge_by_priority_then_name_and_banp_comes_last():
    def cnp(name, tier, priority, action):
        return m.cluster_network_policy(name, tier, priority, ingress=[m.ingress(action, EVERY_POD)])

    anp = m.admin_policy("m", 5, ingress=[m.ingress("Deny", EVERY_POD)])
    banp = m.baseline_policy(ingress=[m.ingress("Deny", EVERY_POD)])
    assert ingress(anp, cnp("z", "Admin", 4, "Accept")) == ("allow", "admin", "z")
    assert ingress(anp, cnp("z", "Admin", 5, "Accept")) == ("deny", "admin", "m")
    assert ingress(anp, cnp("a", "Admin", 5, "Pass")) == ("allow", "default", None)
    assert ingress(banp, cnp("z", "Baseline", 1000, "Accept")) == ("allow", "baseline", "z")
    assert ingress(banp, cnp("z", "Baseline", 1000, "Pass")) == ("allow", "default", None)


def test_a_service_overrides_its_namespace_on_its_ports_and_open_wins():
    def service(name, access):
        return m.service(f"b/{name}", {"app": "db"}, [{"port": 1, "targetPort": 80}], access)

    closed = m.namespace("b", access="closed")
    assert ingress(closed, service("s", "OPEN"), service("a", "Closed")) == ("allow", "annotation", "b/s")
    assert ingress(closed, service("s", "Open"), port=81) == ("deny", "annotation", "b")
    assert ingress(closed, service("s", "Open"), source="203.0.113.9") == ("allow", "default", None)
    assert ingress(closed, service("s", "inherit")) == ("deny", "annotation", "b")
    assert ingress(m.namespace("b", access="Open"), service("s", "Ajar")) == ("deny", "annotation", "b/s")


@pytest.mark.parametrize("action", ["Allow", "Deny"])
def test_an_added_allow_never_blocks_and_an_added_deny_never_opens(action):
    changed = 0
    for seed in range(25):
        world = RandomCluster(seed)
        rules = {
            direction: [world.identity_rule(direction, action) for _ in range(3)] for direction in ("ingress", "egress")
        }
        added = (
            m.identity_policy(f"{NAMESPACES[seed % 3]}/new", **rules)
            if seed % 2
            else m.cluster_identity_policy("new", **rules)
        )
        clusters = m.cluster_of(*world.documents), m.cluster_of(*world.documents, added)
        for source, destination, protocol, port in world.connections(100):
            before, after = (
                decide_both(c, flow_between(c, source, destination, Protocol(protocol), port)).allowed for c in clusters
            )
            assert after in (before, action == "Allow")
            changed += after != before
    assert changed > 20


def test_a_static_pod_has_no_certificate_and_no_service_accounts_identity_but_is_still_denied_by_default():
    static = m.pod("b/static", account="default")
    ordinary = m.pod("b/ordinary", account="default")
    static["metadata"]["annotations"] = {"kubernetes.io/config.mirror": "hash"}
    allow = m.identity_policy("b/p", ingress=[m.ingress("Allow", m.account("b/default"), allowPlaintext=True)])
    state = (m.namespace("b", "enforce"), static, ordinary, allow)
    assert [ingress(*state, source=source)[0] for source in ("b/ordinary", "b/static")] == ["allow", "deny"]
    assert not m.decision([*PODS, *state], "a/web", "b/static").allowed
    assert not flow_between(m.cluster_of(*state), "b/ordinary", "b/static", Protocol.TCP, 80).mtls
