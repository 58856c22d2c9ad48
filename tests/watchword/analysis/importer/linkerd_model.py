"""Random Linkerd policies, and a plain model of what its proxy does with them."""

from tests import manifests as m
from tests.watchword.analysis.importer import worlds as w

DEFAULT_POLICY = "config.linkerd.io/default-inbound-policy"
ACCESS = (
    "all-unauthenticated",
    "all-authenticated",
    "cluster-unauthenticated",
    "cluster-authenticated",
    "deny",
    "audit",
)
CLUSTER_NETWORKS = ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fd00::/8")
SUFFIX = "serviceaccount.identity.linkerd.cluster.local"


def linkerd(kind, name, labels=None, **spec):
    return m.document("policy.linkerd.io/v1beta1", kind, name, labels, spec=spec)


def random_annotations(random):
    return w.optional(random, 0.15, **{DEFAULT_POLICY: lambda: random.choice(ACCESS)})


def random_policies(random):
    def identities():
        namespace, app = random.choice(w.NAMESPACES), random.choice(w.APPS)
        return w.some(random, [f"{app}.{namespace}.{SUFFIX}", f"web.shop.{SUFFIX}", f"*.{namespace}.{SUFFIX}", "*"])

    def networks():
        return [random.choice([{"cidr": random.choice(w.NETWORKS)}, {"cidr": "0.0.0.0/0", "except": ["192.0.2.8/30"]}])]

    def account():
        return {"name": random.choice(w.APPS), **w.optional(random, 0.5, namespace=lambda: "bank")}

    policies = []
    for number in range(random.randint(1, 3)):
        namespace = random.choice(["shop", "shop", "bank"])
        name = f"{namespace}/s{number}"
        spec = {"podSelector": w.random_selector(random), "port": random.choice([*w.PORTS, "main"])}
        spec |= w.optional(random, 0.25, accessPolicy=lambda: random.choice(ACCESS))
        policies.append(linkerd("Server", name, {"group": random.choice("ab")}, **spec))
        policies[-1]["metadata"]["creationTimestamp"] = f"2026-01-{random.randint(10, 28)}T00:00:0{number}Z"
        if random.random() < 0.5:
            client = random.choice([{"unauthenticated": True}, {"meshTLS": {"identities": identities()}}])
            client = {"meshTLS": {"serviceAccounts": [account()]}} if random.random() < 0.3 else client
            server = random.choice(
                [{"name": f"s{number}"}, {"selector": {}}, {"selector": {"matchLabels": {"group": "a"}}}]
            )
            client |= w.optional(random, 0.3, networks=networks)
            policies.append(linkerd("ServerAuthorization", name, server=server, client=client))
        if random.random() < 0.6:
            references = [{"kind": "Namespace", "name": "bank"}, {"kind": "ServiceAccount", **account()}]
            spec = random.choice([{"identities": identities()}, {"identityRefs": w.some(random, references)}])
            policies.append(linkerd("MeshTLSAuthentication", name, **spec))
            policies.append(linkerd("NetworkAuthentication", name, networks=networks()))
            who = [{"kind": "MeshTLSAuthentication", "name": f"s{number}"}, {"kind": "ServiceAccount", **account()}]
            required = [random.choice(who)] if random.random() < 0.7 else []
            required += [{"kind": "NetworkAuthentication", "name": f"s{number}"}] * (random.random() < 0.3)
            target = random.choice([{"kind": "Server", "name": f"s{number}"}, {"kind": "Namespace", "name": namespace}])
            policies.append(linkerd("AuthorizationPolicy", name, targetRef=target, requiredAuthenticationRefs=required))
    return policies


def allows(policies, connection):
    if connection.protocol != "TCP":
        return True
    subject, peer = connection.subject, connection.peer
    identity = f"{peer.account}.{peer.namespace}.{SUFFIX}" if connection.mtls else None

    def specs(kind):
        own = (p for p in policies if p["kind"] == kind and p["metadata"]["namespace"] == subject.namespace)
        return {policy["metadata"]["name"]: policy["spec"] | policy["metadata"] for policy in own}

    def by_default(policy):
        where = policy.startswith(("all", "audit")) or (policy != "deny" and peer.is_in(*CLUSTER_NETWORKS))
        return where and bool(identity or not policy.endswith("-authenticated"))

    def is_named(patterns):
        return identity and any(identity == p or (p[0] == "*" and identity.endswith(p[1:])) for p in patterns)

    def referred(reference):
        if reference.get("kind") == "Namespace":
            return f"*.{reference['name']}.{SUFFIX}"
        return f"{reference['name']}.{reference.get('namespace', subject.namespace)}.{SUFFIX}"

    def is_within(networks):
        return any(peer.is_in(entry["cidr"]) and not peer.is_in(*entry.get("except", ())) for entry in networks)

    def meets(reference):
        if reference["kind"] == "ServiceAccount":
            return is_named([referred(reference)])
        spec = specs(reference["kind"])[reference["name"]]
        if "networks" in spec:
            return is_within(spec["networks"])
        return is_named([*spec.get("identities", ()), *map(referred, spec.get("identityRefs", ()))])

    def admits(client):
        tls = client.get("meshTLS", {})
        who = "unauthenticated" in client or is_named(
            [*tls.get("identities", ()), *map(referred, tls.get("serviceAccounts", ()))]
        )
        return who and (is_within(client["networks"]) if "networks" in client else peer.is_in(*CLUSTER_NETWORKS))

    servers = [
        server
        for server in specs("Server").values()
        if w.selects(server["podSelector"], subject.labels)
        and connection.port in (server["port"], subject.ports.get(server["port"]))
    ]
    if not servers:
        return by_default(subject.annotations.get(DEFAULT_POLICY, "all-unauthenticated"))
    server = min(servers, key=lambda server: server["creationTimestamp"])

    def is_for_it(named):
        return named["name"] == server["name"] if "name" in named else w.selects(named["selector"], server["labels"])

    return (
        by_default(server.get("accessPolicy", "deny"))
        or any(is_for_it(spec["server"]) and admits(spec["client"]) for spec in specs("ServerAuthorization").values())
        or any(
            (spec["targetRef"]["kind"] == "Namespace" or is_for_it(spec["targetRef"]))
            and all(map(meets, spec["requiredAuthenticationRefs"]))
            for spec in specs("AuthorizationPolicy").values()
        )
    )
