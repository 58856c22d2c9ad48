"""The 1,000 policies: 600 NetworkPolicies, 360 IdentityPolicies, 30 ANPs, a BANP and 9 ClusterIdentityPolicies.

Their peers run from one workload, through a team's or an environment's namespaces, to the whole cluster.
"""

from collections.abc import Iterator

from bench.scale.manifests import Json, document
from bench.scale.population import ENVIRONMENTS, HTTP_PORT, METRICS_PORT, NAMESPACES, TEAMS, Namespace, Workload

_UPSTREAM, _OWN = "policy.networking.k8s.io/v1alpha1", "watchword.dev/v1alpha1"
_DNS, _MONITORING = Workload.of(0, "worker"), Workload.of(1, "worker")


def policies() -> Iterator[Json]:
    for number in range(NAMESPACES):
        yield from _network_policies(Namespace(number))
        yield from _identity_policies(Namespace(number))
    yield from _admin_policies()
    yield from _cluster_identity_policies()


def _network_policies(namespace: Namespace) -> Iterator[Json]:
    def policy(name: str, selector: Json, **rules: list[Json]) -> Json:
        spec = {"podSelector": selector, "policyTypes": [direction.title() for direction in rules], **rules}
        return document("networking.k8s.io/v1", "NetworkPolicy", name, namespace.name, spec=spec)

    own: Json = {"podSelector": {}}
    team = _having(team=f"team-{namespace.team}")
    environment = _having(environment=namespace.environment)
    yield policy("own-namespace", {}, ingress=[{"from": [own]}])
    yield policy(
        "api",
        _having(tier="api"),
        ingress=[
            {"from": [{"namespaceSelector": team, "podSelector": _having(tier="worker")}], "ports": [{"port": "http"}]}
        ],
        egress=[
            {"to": [own]},
            {
                "to": [{"namespaceSelector": environment, "podSelector": _having(tier="data")}],
                "ports": [{"port": 5432}],
            },
            {"to": [{"ipBlock": {"cidr": "203.0.113.0/24", "except": ["203.0.113.0/28"]}}], "ports": [{"port": 443}]},
        ],
    )
    if namespace.number % 2:
        yield policy(
            "frontend",
            _having(tier="frontend"),
            ingress=[{"from": [{"namespaceSelector": {}}], "ports": [{"port": HTTP_PORT}]}],
            egress=[{"to": [{"namespaceSelector": team}], "ports": [{"port": "http"}]}],
        )


def _identity_policies(namespace: Namespace) -> Iterator[Json]:
    def policy(tier: str, **spec: object) -> Json:
        subject = {"serviceAccounts": [Workload.of(namespace.number, tier).name]}
        return document(_OWN, "IdentityPolicy", tier, namespace.name, spec={"subject": subject, **spec})

    number = namespace.number
    callers = [Workload.of(number + TEAMS, "worker"), Workload.of(number, "frontend")]
    yield policy(
        "api",
        isolate=["Ingress"],
        ingress=[
            {"action": "Deny", "from": [{"namespace": Namespace((number + 7) % NAMESPACES).name}]},
            {"action": "Allow", "from": [_account(each) for each in callers], "ports": [{"port": HTTP_PORT}]},
        ],
    )
    if number % 2 == 0:
        called = [_DNS, Workload.of(number, "data"), Workload.of(number + TEAMS, "api")]
        services = [{"service": {"namespace": each.namespace.name, "name": each.name}} for each in called]
        yield policy("worker", isolate=["Egress"], egress=[{"action": "Allow", "to": services}])


def _admin_policies() -> Iterator[Json]:
    def policy(name: str, priority: int, namespaces: Json, **rules: list[Json]) -> Json:
        spec = {"priority": priority, "subject": {"namespaces": namespaces}, **rules}
        return document(_UPSTREAM, "AdminNetworkPolicy", name, spec=spec)

    quarantined = [{"pods": {"namespaceSelector": {}, "podSelector": _having(quarantine="true")}}]
    yield policy(
        "quarantine",
        1,
        {},
        ingress=[{"action": "Deny", "from": quarantined}],
        egress=[{"action": "Deny", "to": quarantined}, {"action": "Deny", "to": [{"networks": ["192.0.2.0/24"]}]}],
    )
    dns = [{"portNumber": {"protocol": protocol, "port": 53}} for protocol in ("UDP", "TCP")]
    yield policy("dns", 2, {}, egress=[{"action": "Allow", "to": [_pods_of(_DNS)], "ports": dns}])
    scrapes = {"action": "Allow", "from": [_pods_of(_MONITORING)], "ports": [{"namedPort": "metrics"}]}
    yield policy("monitoring", 3, {}, ingress=[scrapes])
    for number in range(TEAMS):
        team = _having(team=f"team-{number}")
        yield policy(f"team-{number}", 10 + number, team, ingress=[{"action": "Pass", "from": [{"namespaces": team}]}])
    for number, name in enumerate(ENVIRONMENTS):
        others = {"matchExpressions": [{"key": "environment", "operator": "NotIn", "values": [name]}]}
        apart = {"action": "Deny", "from": [{"namespaces": others}]}
        yield policy(name, 100 + number, _having(environment=name), ingress=[apart])
    closed = {"subject": {"namespaces": {}}, "ingress": [{"action": "Deny", "from": [{"namespaces": {}}]}]}
    yield document(_UPSTREAM, "BaselineAdminNetworkPolicy", "default", spec=closed)


def _cluster_identity_policies() -> Iterator[Json]:
    def policy(name: str, subject: Json, rule: Json) -> Json:
        return document(_OWN, "ClusterIdentityPolicy", name, spec={"subject": subject, "ingress": [rule]})

    from_outside = {"action": "Deny", "from": [{"group": "Anonymous"}], "ports": [{"port": METRICS_PORT}]}
    yield policy("private-metrics", {"allNamespaces": True}, from_outside)
    for team in range(8):
        names = [each.name for each in map(Namespace, range(team, NAMESPACES, TEAMS)) if each.enrolled]
        plaintext = {"action": "Deny", "from": [{"group": "Plaintext"}], "exceptFrom": [_account(_MONITORING)]}
        yield policy(f"require-mtls-{team}", {"namespaces": names}, plaintext)


def _having(**labels: str) -> Json:
    return {"matchLabels": labels}


def _pods_of(workload: Workload) -> Json:
    namespace = {"matchLabels": {"kubernetes.io/metadata.name": workload.namespace.name}}
    return {"pods": {"namespaceSelector": namespace, "podSelector": _having(app=workload.name)}}


def _account(workload: Workload) -> Json:
    return {"serviceAccount": {"namespace": workload.namespace.name, "name": workload.name}}
