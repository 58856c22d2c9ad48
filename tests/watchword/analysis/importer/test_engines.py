"""What the import makes of each engine's features, beyond those that the random policies use."""

from ipaddress import ip_address

import pytest
import yaml
from msgspec.structs import replace

from identity.spiffe import SpiffeID
from policy.decide import decide, decide_both
from policy.flow import Direction, Flow
from policy.ports import Protocol
from tests import manifests as m
from tests.watchword.analysis.importer.calico_model import calico
from tests.watchword.analysis.importer.cilium_model import cilium
from tests.watchword.analysis.importer.istio_model import authorization_policy, peer_authentication
from tests.watchword.analysis.importer.linkerd_model import SUFFIX, linkerd
from tests.watchword.analysis.importer.worlds import cluster_of, policies_in, run_import

ADDRESSES = {"web": "10.0.0.2", "api": "10.0.0.3", "db": "10.0.0.4", "teller": "10.0.0.5", "extra": "10.0.0.6"}
SHOP = [
    m.namespace("shop", "audit"),
    m.namespace("bank", "audit"),
    m.node("here", ["172.18.0.2"], ["10.0.0.0/24"]),
    *(m.pod(f"shop/{name}", "here", ADDRESSES[name]) for name in ("web", "api", "db")),
    m.pod("bank/teller", "here", ADDRESSES["teller"]),
]
API = "cluster.local/ns/shop/sa/api"
OUTSIDE = "192.0.2.1"


class Imported:
    def __init__(self, *documents, arguments=(), base=SHOP):
        result = run_import([*base, *documents], *arguments)
        self.status, self.text, self.report = result.exit_code, result.stdout, result.stderr
        self.policies = policies_in(self.text)
        self.cluster = cluster_of([*base, *documents, *self.policies])

    def end(self, name):
        return self.cluster.endpoint(ip_address(ADDRESSES.get(name, name)))

    def allows(self, client, server, port=80, protocol="TCP"):
        return decide_both(self.cluster, Flow.new(self.end(client), self.end(server), Protocol(protocol), port)).allowed

    def clients_of(self, server, port=80):
        names = ("web", "api", "teller", OUTSIDE)
        return {name for name in names if name != server and self.allows(name, server, port)}


def source(**fields):
    return {"from": [{"source": fields}]}


def for_db(*rules, **spec):
    return authorization_policy("shop/db", selector=m.apps("db"), rules=list(rules), **spec)


def mesh_config(**settings):
    return m.document("v1", "ConfigMap", "istio-system/istio", data={"mesh": yaml.dump(settings)})


def test_an_empty_spec_closes_tcp_and_leaves_udp_alone():
    imported = Imported(authorization_policy("shop/nothing"))
    assert (imported.status, imported.clients_of("db")) == (0, set())
    assert imported.allows("web", "db", 53, "UDP")
    assert imported.allows("web", "teller")
    assert "ICMP is denied" in imported.text


def test_an_allow_for_part_of_an_account_is_commented_out_and_works_once_it_is_restored():
    documents = m.pod("shop/extra", "here", ADDRESSES["extra"], account="db"), for_db(source(principals=[API]))
    imported = Imported(*documents)
    assert (imported.status, imported.clients_of("db"), imported.clients_of("extra")) == (1, set(), set())
    assert "selects only some of the pods of shop/db, so the Allow is left out" in imported.report

    restored = imported.text.replace("# - ", "- ").replace("#   ", "  ")
    imported.cluster = cluster_of([*SHOP, *documents, *policies_in(restored)])
    assert imported.clients_of("db") == {"api"}


def test_a_selector_that_matches_no_workload_isolates_the_accounts_that_are_not_in_the_input():
    policy = authorization_policy("shop/cache", selector=m.apps("cache"), rules=[{}])
    imported = Imported(policy)
    imported.cluster = cluster_of([*SHOP, m.pod("shop/cache", "here", ADDRESSES["extra"]), *imported.policies])
    assert (imported.status, imported.clients_of("extra")) == (1, set())
    assert imported.allows("web", "db")


def test_a_controller_with_no_pods_gives_its_account():
    policy = authorization_policy("shop/report", selector=m.apps("report"))
    imported = Imported(m.controller("shop/report", "CronJob", account="reporter"), policy)
    assert (imported.status, [p["spec"]["subject"] for p in imported.policies]) == (
        0,
        [{"serviceAccounts": ["reporter"]}],
    )


def test_a_deny_with_an_http_condition_keeps_its_other_conditions():
    rule = source(namespaces=["bank"]) | {"to": [{"operation": {"ports": ["80"], "paths": ["/admin"]}}]}
    imported = Imported(for_db(rule, action="DENY"))
    assert (imported.status, imported.clients_of("db")) == (1, {"web", "api", OUTSIDE})
    assert imported.allows("teller", "db", 81)


@pytest.mark.parametrize(
    "rule",
    [
        source(requestPrincipals=["*"]),
        source(remoteIpBlocks=["0.0.0.0/0"]),
        source(notYetInvented=["x"]),
        {"to": [{"operation": {"ports": ["80"]}}, {"operation": {"notPaths": ["/admin"]}}]},
        {"when": [{"key": "connection.sni", "notValues": ["db"]}]},
    ],
)
def test_an_allow_with_a_condition_that_cannot_be_checked_is_left_out(rule):
    imported = Imported(for_db(rule, source(principals=[API])))
    assert (imported.status, imported.clients_of("db")) == (1, {"api"})


@pytest.mark.parametrize(
    "change", [{"spec": {"action": "AUDIT"}}, {"metadata": {"annotations": {"istio.io/dry-run": "true"}}}]
)
def test_a_policy_that_only_logs_opens_nothing_and_closes_nothing(change):
    logging = authorization_policy("shop/logs", rules=[source(namespaces=["bank"])])
    logging |= {key: logging[key] | value for key, value in change.items()}
    imported = Imported(logging, for_db(source(principals=[API])))
    assert (imported.status, imported.clients_of("db")) == (1, {"api"})
    assert imported.allows("web", "api")


@pytest.mark.parametrize(
    ("documents", "arguments", "is_closed"),
    [
        ([], [], False),
        ([mesh_config(rootNamespace="bank")], [], True),
        ([], ["--istio-root-namespace", "bank"], True),
        ([mesh_config(rootNamespace="bank")], ["--istio-root-namespace", "other"], False),
        (
            [
                m.document(
                    "install.istio.io/v1alpha1", "IstioOperator", "x", spec={"meshConfig": {"rootNamespace": "bank"}}
                )
            ],
            [],
            True,
        ),
    ],
)
def test_the_root_namespace(documents, arguments, is_closed):
    imported = Imported(authorization_policy("bank/nothing"), *documents, arguments=arguments)
    assert (imported.allows("web", "db"), imported.allows("web", "teller")) == (not is_closed, False)


@pytest.mark.parametrize(("labels", "is_open"), [({}, True), ({"watchword.dev/mesh": "audit"}, False)])
def test_a_mesh_wide_policy_spares_only_namespaces_that_are_shown_to_be_outside_the_mesh(labels, is_open):
    base = [m.namespace("shop", **{"istio-injection": "enabled"}), m.namespace("bank", **labels), *SHOP[2:]]
    imported = Imported(peer_authentication("istio-system/default", "STRICT"), base=base)
    assert (imported.allows(OUTSIDE, "db"), imported.allows(OUTSIDE, "teller")) == (False, is_open)


@pytest.mark.parametrize(
    ("domain", "clients"), [("corp", {"api"}), ("old", {"api"}), ("cluster.local", {"api"}), ("x", set())]
)
def test_istios_trust_domain_and_its_aliases_are_the_local_one(domain, clients):
    config = mesh_config(trustDomain="corp", trustDomainAliases=["old"])
    imported = Imported(config, for_db(source(principals=[f"{domain}/ns/shop/sa/api"])))
    assert (imported.status, imported.clients_of("db")) == (0, clients)


def test_with_no_mesh_config_a_deny_of_an_unknown_trust_domain_also_denies_the_local_identity():
    imported = Imported(for_db(source(principals=["corp/ns/shop/sa/api"]), action="DENY"))
    assert (imported.status, imported.clients_of("db")) == (1, {"web", "teller", OUTSIDE})
    assert "corp may be Istio's own trust domain" in imported.report


def test_a_foreign_principal_becomes_a_spiffe_id():
    imported = Imported(mesh_config(), for_db(source(principals=["partner.org/ns/a/sa/b"])))

    def admits(path):
        client = replace(imported.end(OUTSIDE), federated=True, identity=SpiffeID.parse(f"spiffe://partner.org{path}"))
        return decide(
            imported.cluster, Flow(client, imported.end("db"), Protocol.TCP, 80, True), Direction.INGRESS
        ).allowed

    assert (imported.status, admits("/ns/a/sa/b"), admits("/ns/a/sa/c")) == (0, True, False)


def test_of_two_peer_authentications_with_no_age_the_stricter_counts():
    for modes in (("STRICT", "PERMISSIVE"), ("PERMISSIVE", "STRICT")):
        imported = Imported(
            *(peer_authentication(f"shop/{name}", mode) for name, mode in zip("ab", modes, strict=True))
        )
        assert (imported.status, imported.clients_of("db")) == (1, {"web", "api", "teller"})


WAYPOINT = m.pod(
    "shop/waypoint", "here", ADDRESSES["extra"], **{"gateway.istio.io/managed": "istio.io-mesh-controller"}
)


def test_an_allow_of_a_waypoint_admits_only_the_waypoint_and_is_reported():
    imported = Imported(WAYPOINT, for_db(source(principals=["cluster.local/ns/shop/sa/waypoint"])))
    assert (imported.status, imported.clients_of("db"), imported.allows("extra", "db")) == (1, set(), True)
    assert "allows a waypoint" in imported.report


@pytest.mark.parametrize(
    ("kind", "name"), [("Service", "db"), ("Gateway", "waypoint"), ("GatewayClass", "istio-waypoint")]
)
def test_a_waypoints_policy_moves_to_the_pods_behind_it_and_does_not_add_to_theirs(kind, name):
    service = m.service("shop/db", {"app": "db"}, [{"port": 80}])
    rules = [source(principals=[API]), source(namespaces=["bank"])]
    at_waypoint = authorization_policy("shop/front", targetRefs=[{"kind": kind, "name": name}], rules=rules)
    imported = Imported(WAYPOINT, service, at_waypoint, for_db(source(namespaces=["shop"])))
    assert (imported.status, imported.clients_of("db"), imported.allows("extra", "db")) == (1, {"api"}, True)


def test_a_policy_for_an_ingress_gateway_is_for_its_pods():
    gateway = m.pod("shop/edge", "here", ADDRESSES["extra"], **{"gateway.networking.k8s.io/gateway-name": "edge"})
    rules = [source(ipBlocks=["192.0.2.0/24"])]
    imported = Imported(
        gateway, authorization_policy("shop/edge", targetRef={"kind": "Gateway", "name": "edge"}, rules=rules)
    )
    assert (imported.status, imported.clients_of("extra"), imported.allows("web", "db")) == (0, {OUTSIDE}, True)


def test_an_allow_does_not_open_a_closed_namespace():
    base = [m.namespace("shop", "audit", "Closed"), *SHOP[1:]]
    assert Imported(for_db({}), base=base).clients_of("db") == {"web", "api"}


@pytest.mark.parametrize(("arguments", "status"), [([], 1), (["--pod-network", "10.0.0.0/24"], 0)])
def test_a_deny_of_addresses_covers_the_pods_that_may_have_them(arguments, status):
    base = [*SHOP[:2], *SHOP[3:]]
    imported = Imported(for_db(source(ipBlocks=["10.9.0.0/16"]), action="DENY"), arguments=arguments, base=base)
    assert (imported.status, imported.allows("web", "db")) == (status, not status)
    assert (imported.allows("10.9.0.1", "db"), imported.allows(OUTSIDE, "db")) == (False, True)


SERVER = linkerd("Server", "shop/db", podSelector=m.apps("db"), port=80)


def admitting(*references, target="Server"):
    target = {"kind": target, "name": "db"}
    return linkerd("AuthorizationPolicy", "shop/db", targetRef=target, requiredAuthenticationRefs=list(references))


ADMIT_API = admitting({"kind": "ServiceAccount", "name": "api"})


def test_a_server_closes_only_its_port():
    imported = Imported(SERVER, ADMIT_API)
    assert (imported.status, imported.clients_of("db"), imported.allows(OUTSIDE, "db", 81)) == (0, {"api"}, True)


@pytest.mark.parametrize(
    "documents",
    [
        [admitting(target="HTTPRoute")],
        [linkerd("ServerAuthorization", "shop/db", server={"name": ""}, client={"unauthenticated": True})],
        [admitting({"kind": "MeshTLSAuthentication", "name": "missing"})],
        [ADMIT_API, linkerd("HTTPRoute", "shop/db", parentRefs=[{"kind": "Server", "name": "db"}])],
    ],
)
def test_a_server_stays_closed_when_its_authorization_is_left_out(documents):
    imported = Imported(SERVER, *documents)
    assert (imported.status, imported.clients_of("db")) == (1, set())


def test_linkerds_settings_give_its_default_policy_and_its_identities():
    values = {"identityTrustDomain": "corp", "proxy": {"defaultInboundPolicy": "deny"}}
    config = m.document("v1", "ConfigMap", "mesh/linkerd-config", data={"values": yaml.dump(values)})
    identities = ["api.shop.serviceaccount.identity.mesh.corp", f"web.shop.{SUFFIX}"]
    client = {"meshTLS": {"identities": identities}}
    documents = config, SERVER, linkerd("ServerAuthorization", "shop/db", server={"name": "db"}, client=client)
    assert (Imported(*documents).clients_of("db"), Imported(*documents).clients_of("api")) == ({"api"}, set())
    overridden = Imported(*documents, arguments=["--linkerd-default-policy", "all-authenticated"])
    assert overridden.clients_of("api") == {"web", "teller"}


def test_a_controllers_annotation_makes_linkerd_require_an_identity_on_some_ports():
    controller = m.controller("shop/db")
    annotations = {"config.linkerd.io/proxy-require-identity-inbound-ports": "80, 90-99"}
    controller["spec"]["template"]["metadata"]["annotations"] = annotations
    policies = Imported(controller, base=SHOP[:3]).policies
    imported = Imported(*policies)
    assert [imported.allows(OUTSIDE, "db", port) for port in (80, 81, 95)] == [False, True, False]
    assert imported.allows("web", "db")


@pytest.mark.parametrize(("order", "clients"), [(10, {"api", "teller"}), (2_000_000, {"api"})])
def test_a_calico_pass_skips_the_rest_of_its_tier_and_leaves_the_verdict_to_the_next(order, clients):
    def policy(name, *rules, **spec):
        ingress = [{"action": action, "source": {"selector": selector}} for action, selector in rules]
        return calico("GlobalNetworkPolicy", name, selector="app == 'db'", ingress=ingress, **spec)

    imported = Imported(
        calico("Tier", "security", order=order),
        policy("later", ("Deny", "app in {'api', 'web'}"), ("Allow", "app == 'teller'"), tier="security", order=2),
        policy("sooner", ("Pass", "app in {'api', 'web'}"), tier="security", order=1),
        policy("usual", ("Allow", "app == 'api'")),
    )
    assert (imported.status, imported.clients_of("db")) == (0, clients)


def test_a_calico_allow_that_beats_a_network_policy_is_reported():
    policy = calico("NetworkPolicy", "shop/db", order=1, selector="app == 'db'", ingress=[{"action": "Allow"}])
    imported = Imported(policy, m.network_policy("shop/db", "db"))
    assert (imported.status, imported.clients_of("db")) == (1, set())
    assert "Kubernetes' own policies deny" in imported.report


@pytest.mark.parametrize(("version", "may_call"), [("projectcalico.org/v3", True), ("crd.projectcalico.org/v1", False)])
def test_a_raw_calico_policy_with_no_types_governs_both_directions(version, may_call):
    imported = Imported(calico("NetworkPolicy", "shop/db", selector="app == 'db'") | {"apiVersion": version})
    assert (imported.clients_of("db"), imported.allows("db", "web"), imported.status) == (set(), may_call, not may_call)


@pytest.mark.parametrize(
    ("spec", "status"), [({"nets": ["198.51.100.0/24"]}, 0), ({"allowedEgressDomains": ["example.org"]}, 1), (None, 1)]
)
def test_a_deny_of_a_network_set_whose_addresses_are_unknown_covers_all_outside_addresses(spec, status):
    rules = [{"action": "Deny", "destination": {"selector": "has(bad)", "namespaceSelector": "global()"}}]
    sets = [calico("GlobalNetworkSet", "bad", {"bad": "yes"}, **spec)] if spec else []
    imported = Imported(*sets, calico("NetworkPolicy", "shop/all", egress=[*rules, {"action": "Allow"}]))
    verdicts = [imported.allows("api", server) for server in ("198.51.100.1", OUTSIDE, "db")]
    assert (imported.status, verdicts) == (status, [False, not status, True])


def test_a_calico_service_is_its_pods_on_their_target_ports():
    service = m.service("shop/db", {"app": "db"}, [{"port": 80, "targetPort": 5432}])
    rule = {"action": "Allow", "destination": {"services": {"name": "db", "namespace": "shop"}}}
    imported = Imported(service, calico("NetworkPolicy", "shop/api", selector="app == 'api'", egress=[rule]))
    verdicts = [imported.allows("api", server, port) for server, port in (("db", 5432), ("db", 80), ("web", 5432))]
    assert (imported.status, verdicts) == (0, [True, False, False])


@pytest.mark.parametrize("condition", [{"http": {"methods": ["GET"]}}, {"source": {"ports": [53]}}])
def test_calicos_conditions_that_have_no_equivalent(condition):
    rule = {"protocol": "TCP", **condition}
    for actions in (["Allow"], ["Deny", "Allow"]):
        rules = [{"action": actions[0], **rule}, *({"action": action} for action in actions[1:])]
        imported = Imported(calico("NetworkPolicy", "shop/db", selector="app == 'db'", ingress=rules))
        assert (imported.status, imported.clients_of("db")) == (1, set())
        assert imported.allows("web", "db", 53, "UDP") is (len(actions) == 2)


@pytest.mark.parametrize(
    "rule",
    [
        {"toFQDNs": [{"matchPattern": "*.example.org"}]},
        {"toEntities": ["kube-apiserver"]},
        {"toCIDRSet": [{"cidrGroupRef": "partners"}]},
        {"toEntities": ["world"], "toPorts": [{"ports": [{"port": "80"}], "serverNames": ["example.org"]}]},
        {"toEntities": ["world"], "authentication": {"mode": "required"}},
        {"toEntities": ["world"], "icmps": [{"fields": [{"type": 8}]}]},
        {"toServices": [{"k8sService": {"serviceName": "unknown", "namespace": "shop"}}]},
        {"toEndpoints": [], "toPorts": [{"ports": [{"port": "80"}]}]},
    ],
)
def test_ciliums_allows_that_have_no_equivalent_are_left_out(rule):
    imported = Imported(
        cilium("shop/api", endpointSelector=m.apps("api"), egress=[rule, {"toEndpoints": [m.apps("db")]}])
    )
    assert (imported.status, imported.allows("api", OUTSIDE), imported.allows("api", "db")) == (1, False, True)
    assert "spec.egress[0]" in imported.report


def test_ciliums_requirements_narrow_the_other_rules_and_specs_are_read():
    rules = [{"fromRequires": [m.apps("api")]}, {"fromEndpoints": [{}]}]
    policy = m.document("cilium.io/v2", "CiliumNetworkPolicy", "shop/db")
    imported = Imported(policy | {"specs": [{"endpointSelector": m.apps("db"), "ingress": [rule]} for rule in rules]})
    assert (imported.status, imported.clients_of("db")) == (1, {"api"})


@pytest.mark.parametrize(
    "policy",
    [
        cilium("hosts", nodeSelector={}, ingress=[{}]),
        cilium("edge", endpointSelector={"matchLabels": {"reserved:ingress": ""}}, ingress=[{}]),
        calico("GlobalNetworkPolicy", "hosts", preDNAT=True, applyOnForward=True, ingress=[{"action": "Deny"}]),
    ],
)
def test_a_policy_for_hosts_is_reported(policy):
    imported = Imported(policy)
    assert (imported.status, imported.policies) == (1, [])


def test_long_lists_are_split_within_the_limits_of_the_crds():
    names = [f"a{number}" for number in range(120)]
    each_on_its_port = [
        source(serviceAccounts=[n]) | {"to": [{"operation": {"ports": [str(1000 + i)]}}]} for i, n in enumerate(names)
    ]
    excepting = source(notServiceAccounts=names) | {
        "to": [{"operation": {"ports": [str(2 * n) for n in range(1, 120)]}}]
    }
    imported = Imported(for_db(*each_on_its_port, excepting), m.pod("shop/a119", "here", ADDRESSES["extra"]))
    rules = [rule for policy in imported.policies for rule in policy["spec"]["ingress"]]
    lists = [
        *(policy["spec"]["ingress"] for policy in imported.policies),
        *(v for rule in rules for v in rule.values()),
    ]
    assert max(len(value) for value in lists if isinstance(value, list)) == 100
    assert [imported.allows("extra", "db", port) for port in (1119, 1118, 238)] == [True, False, False]
    assert (imported.allows("web", "db", 238), imported.status) == (True, 1)


@pytest.mark.parametrize(
    ("closing", "is_open"),
    [
        (m.namespace("shop", "enforce"), False),
        (m.service_account("shop/db", "enforce"), False),
        (m.cluster_identity_policy("own", subject={"allNamespaces": True}, defaultDeny=["Ingress"]), False),
        (m.identity_policy("shop/own", subject={"serviceAccounts": ["db"]}, isolate=["Ingress"]), False),
        (m.identity_policy("shop/own", isolate=["Ingress"], mode="Audit"), True),
        (m.namespace("shop", "enforce", "Open"), True),
    ],
)
def test_only_the_originals_allows_open_a_default_deny_of_watchwords(closing, is_open):
    base = SHOP[1:] if closing["kind"] == "Namespace" else SHOP
    imported = Imported(closing, SERVER, ADMIT_API, base=base)
    assert (imported.status, imported.clients_of("db")) == (0, {"api"})
    assert (imported.allows("web", "db", 81), imported.allows("web", "db", 53, "UDP")) == (is_open, is_open)


def test_a_mesh_wide_policy_opens_no_default_deny():
    own = m.cluster_identity_policy("own", subject={"namespaces": ["bank"]}, defaultDeny=["Ingress"])
    imported = Imported(own, m.service_account("shop/db", "enforce"), authorization_policy("istio-system/nothing"))
    assert [imported.allows("web", server, 53, "UDP") for server in ("api", "db", "teller")] == [True, False, False]


@pytest.mark.parametrize(
    ("of_port", "of_rule", "is_open"),
    [
        ({"rules": {"http": [{"method": "GET"}]}}, {}, False),
        ({}, {"authentication": {"mode": "required"}}, False),
        ({}, {}, True),
    ],
)
def test_ciliums_conditions_on_requests_restrict_even_with_no_default_deny(of_port, of_rule, is_open):
    rule = {"fromEndpoints": [m.apps("web")], "toPorts": [{"ports": [{"port": "80"}], **of_port}], **of_rule}
    spec = {"endpointSelector": m.apps("db"), "ingress": [rule], "enableDefaultDeny": {"ingress": False}}
    imported = Imported(cilium("shop/db", **spec))
    assert (imported.status, imported.allows("web", "db")) == (not is_open, is_open)
    assert (imported.allows("api", "db"), imported.allows("web", "db", 81)) == (True, True)


def test_cilium_ignores_another_namespace_in_the_selector_of_a_policys_pods():
    selector = {"matchLabels": {"app": "db", "k8s:io.kubernetes.pod.namespace": "bank"}}
    imported = Imported(cilium("shop/db", endpointSelector=selector, ingress=[{"fromEndpoints": [m.apps("api")]}]))
    assert (imported.status, imported.clients_of("db"), imported.allows("web", "teller")) == (0, {"api"}, True)


@pytest.mark.parametrize(("key", "is_open"), [("service.istio.io/canonical-name", False), ("name", True)])
def test_a_controllers_pods_may_have_the_labels_that_an_injector_adds(key, is_open):
    policy = authorization_policy("shop/db", selector={"matchLabels": {key: "db"}}, action="DENY", rules=[{}])
    policies = Imported(m.controller("shop/db"), policy, base=SHOP[:3]).policies
    assert Imported(*policies).allows("teller", "db") is is_open


@pytest.mark.parametrize(
    ("denied", "is_allowed"),
    [({"ipBlocks": ["192.0.2.0/24"]}, False), ({"namespaces": ["a"]}, False), ({"principals": [API]}, True)],
)
def test_a_deny_may_match_a_trust_domain_that_is_not_in_the_input(denied, is_allowed):
    deny = authorization_policy("shop/deny", action="DENY", rules=[source(**denied)])
    imported = Imported(mesh_config(), for_db(source(principals=["partner.org/*"])), deny)
    client = replace(imported.end(OUTSIDE), federated=True, identity=SpiffeID.parse("spiffe://partner.org/ns/a/sa/b"))
    answer = decide(imported.cluster, Flow(client, imported.end("db"), Protocol.TCP, 80, True), Direction.INGRESS)
    assert (imported.status, answer.allowed) == (not is_allowed, is_allowed)


@pytest.mark.parametrize(("domain", "is_open"), [("old-corp", False), ("other", True)])
def test_an_alias_of_istios_trust_domain_may_have_a_wildcard(domain, is_open):
    deny = for_db(source(principals=[f"{domain}/ns/shop/sa/api"]), action="DENY")
    assert Imported(mesh_config(trustDomainAliases=["*-corp"]), deny).allows("api", "db") is is_open


@pytest.mark.parametrize("is_ambient", [False, True])
@pytest.mark.parametrize(
    "policy",
    [
        for_db({"when": [{"key": "source.serviceAccount", "values": ["api"]}]}),
        for_db(source(trustDomains=["cluster.local"])),
        for_db(source(namespaces=["shop"], notTrustDomains=["cluster.local"]), action="DENY"),
    ],
)
def test_ztunnel_reads_fewer_conditions_than_a_sidecar(policy, is_ambient):
    labels = {"istio.io/dataplane-mode": "ambient"} if is_ambient else {"istio-injection": "enabled"}
    imported = Imported(*Imported(policy, base=[m.namespace("shop", **labels), *SHOP[1:]]).policies)
    assert imported.allows("api", "db") is not is_ambient


@pytest.mark.parametrize(("second", "is_open"), [(0, False), (1, True)])
def test_of_two_peer_authentications_of_one_age_the_stricter_counts(second, is_open):
    policies = peer_authentication("shop/a", "PERMISSIVE"), peer_authentication("shop/b", "STRICT")
    for policy, created in zip(policies, (0, second), strict=True):
        policy["metadata"]["creationTimestamp"] = f"2026-01-01T00:00:0{created}Z"
    imported = Imported(*policies)
    assert (imported.status, imported.allows(OUTSIDE, "db")) == (not is_open, is_open)


@pytest.mark.parametrize(("mode", "policy", "status"), [("REGISTRY_ONLY", "Deny", 1), ("ALLOW_ANY", "Allow", 0)])
def test_a_meshs_limit_on_egress_is_reported(mode, policy, status):
    outbound = {"outboundTrafficPolicy": {"mode": mode}}
    sidecar = m.document("networking.istio.io/v1", "Sidecar", "shop/default", spec=outbound)
    for document in (mesh_config(**outbound), sidecar, linkerd("EgressNetwork", "shop/all", trafficPolicy=policy)):
        imported = Imported(document)
        assert (imported.status, "limits egress" in imported.report) == (status, status)


@pytest.mark.parametrize(
    ("name", "annotation", "policies", "status"),
    [
        ("db", {"sidecar.istio.io/inject": "false"}, [for_db(source(principals=[API]))], 1),
        ("api", {"sidecar.istio.io/inject": "false"}, [for_db(source(principals=[API]))], 1),
        ("web", {"sidecar.istio.io/inject": "false"}, [for_db(source(principals=[API]))], 0),
        ("db", {"traffic.sidecar.istio.io/excludeInboundPorts": "81"}, [for_db(source(principals=[API]))], 1),
        ("api", {"traffic.sidecar.istio.io/excludeInboundPorts": "81"}, [for_db(source(principals=[API]))], 0),
        ("db", {"linkerd.io/inject": "disabled"}, [SERVER, ADMIT_API], 1),
        ("api", {"linkerd.io/inject": "disabled"}, [SERVER, ADMIT_API], 1),
        ("web", {"linkerd.io/inject": "disabled"}, [SERVER, ADMIT_API], 0),
        ("db", {"config.linkerd.io/skip-inbound-ports": "80"}, [SERVER, ADMIT_API], 1),
    ],
)
def test_a_pod_that_opts_out_of_a_mesh_is_reported_if_a_rule_concerns_it(name, annotation, policies, status):
    pod = m.pod(f"shop/{name}", "here", ADDRESSES[name])
    pod["metadata"]["annotations"] = annotation
    imported = Imported(pod, *policies, base=[other for other in SHOP if other["metadata"]["name"] != name])
    assert (imported.status, "outside the mesh" in imported.report) == (status, status)
    assert imported.clients_of("db") == {"api"}


def test_a_note_names_the_accounts_that_lose_icmp():
    def passing(*rules):
        return Imported(calico("NetworkPolicy", "shop/db", selector="app == 'db'", ingress=list(rules)))

    assert "ICMP" not in passing({"action": "Allow"}).report
    assert "ICMP" not in Imported(peer_authentication("shop/default", "STRICT")).report
    assert "ICMP is denied to or from shop/db," in Imported(for_db()).report
    assert "ICMP is denied to or from shop/db," in passing({"action": "Pass", "notProtocol": "TCP"}).report


@pytest.mark.parametrize(("order", "is_open"), [(5, False), (6, True)])
def test_versions_of_calico_break_a_tie_in_order_differently(order, is_open):
    deny = {"action": "Deny", "source": {"selector": "app == 'web'"}}
    imported = Imported(
        calico("NetworkPolicy", "shop/allow", order=5, ingress=[{"action": "Allow"}]),
        calico("GlobalNetworkPolicy", "deny", order=order, selector="app == 'db'", ingress=[deny]),
    )
    assert (imported.status, imported.allows("web", "db"), imported.allows("api", "db")) == (not is_open, is_open, True)


@pytest.mark.parametrize(("labels", "is_open"), [({"istio.io/dataplane-mode": "ambient"}, False), ({}, True)])
def test_in_ambient_mode_a_ports_disable_does_not_lift_an_inherited_strict(labels, is_open):
    spec = {"selector": m.apps("db"), "portLevelMtls": {"80": {"mode": "DISABLE"}}}
    own = m.document("security.istio.io/v1", "PeerAuthentication", "shop/db", spec=spec)
    imported = Imported(
        own, peer_authentication("shop/default", "STRICT"), base=[m.namespace("shop", **labels), *SHOP[1:]]
    )
    assert (imported.status, imported.allows(OUTSIDE, "db")) == (1, is_open)
