"""Random Istio policies, and a plain model of what a sidecar does with them."""

from tests import manifests as m
from tests.watchword.analysis.importer import worlds as w

ROOT = "istio-system"


def authorization_policy(name, **spec):
    return m.document("security.istio.io/v1", "AuthorizationPolicy", name, spec=spec)


def peer_authentication(name, mode=None, **spec):
    spec |= {"mtls": {"mode": mode}} if mode else {}
    return m.document("security.istio.io/v1", "PeerAuthentication", name, spec=spec)


def random_policies(random):
    def principal():
        namespace, app = random.choice(w.NAMESPACES), random.choice(w.APPS)
        whole = f"cluster.local/ns/{namespace}/sa/{app}"
        partial = [
            "*",
            f"cluster.local/ns/{namespace}/*",
            f"*/ns/{namespace}/sa/{app}",
            f"*/sa/{app}",
            f"{whole[:-1]}*",
        ]
        return random.choice([whole] * 5 + partial + ["cluster.local/ns/shop*", f"other.org/ns/{namespace}/sa/{app}"])

    values = {
        "principals": principal,
        "namespaces": lambda: random.choice([*w.NAMESPACES * 2, "*", "shop*", "*-dev", "new"]),
        "serviceAccounts": lambda: random.choice(["", "shop/", "bank/"]) + random.choice(w.APPS),
        "ipBlocks": lambda: random.choice(w.NETWORKS),
        "ports": lambda: str(random.choice(w.PORTS)),
        "methods": lambda: "GET",
    }

    def conditions(*keys):
        chosen = sorted(set(random.choices(keys, k=random.choice([1, 1, 2]))))
        return {
            key if random.random() < 0.75 else _negative(key): [values[key]() for _ in range(random.randint(1, 2))]
            for key in chosen
        }

    def when():
        key = random.choice(list(_ATTRIBUTES))
        return [{"key": key, random.choice(["values", "notValues"]): [values[_ATTRIBUTES[key]]()]}]

    def rule():
        sources = ("principals", "principals", "namespaces", "namespaces", "serviceAccounts", "ipBlocks")
        made = w.optional(
            random, 0.8, **{"from": lambda: [{"source": conditions(*sources)} for _ in w.some(random, "ab")]}
        )
        made |= w.optional(random, 0.5, to=lambda: [{"operation": conditions(*["ports"] * 6, "methods")}])
        return made | w.optional(random, 0.15, when=when)

    policies = []
    for number in range(random.randint(1, 3)):
        name = f"{random.choice([*w.NAMESPACES, 'shop', ROOT])}/p{number}"
        action = random.choice(["ALLOW"] * 8 + ["DENY"] * 5 + ["CUSTOM"])
        rules = [rule() for _ in range(random.randint(0, 2))]
        policies.append(
            authorization_policy(name, selector=w.random_selector(random, False), action=action, rules=rules)
        )
    for number in range(random.choice([0, 0, 1, 2, 4])):
        modes = ["STRICT"] * 5 + ["PERMISSIVE"] * 3 + ["UNSET", "UNSET", "DISABLE"]
        selector = w.random_selector(random, False) if random.random() < 0.6 else {}
        ports = {str(random.choice(w.PORTS)): {"mode": random.choice(modes)}} if selector and number % 2 else {}
        name = f"{random.choice(['shop', 'shop', 'bank', ROOT])}/a{number}"
        policies.append(peer_authentication(name, random.choice(modes), selector=selector, portLevelMtls=ports))
        policies[-1]["metadata"]["creationTimestamp"] = f"2026-01-{random.randint(10, 28)}T00:00:0{number}Z"
    return policies


_ATTRIBUTES = {
    "source.principal": "principals",
    "source.namespace": "namespaces",
    "source.ip": "ipBlocks",
    "destination.port": "ports",
}


def _negative(key):
    return f"not{key[0].upper()}{key[1:]}"


def allows(policies, connection):
    """Whether Istio allows every request on the connection, whatever its method, and whatever a provider says."""
    if connection.protocol != "TCP":
        return True
    subject = connection.subject
    selecting = [
        policy
        for policy in policies
        if policy["metadata"]["namespace"] in (subject.namespace, ROOT)
        and w.selects(policy["spec"].get("selector", {}), subject.labels)
    ]
    mode = _mode([policy for policy in selecting if policy["kind"] == "PeerAuthentication"], connection.port)
    if mode == "STRICT" and not connection.mtls:
        return False
    connection = connection._replace(mtls=connection.mtls and mode != "DISABLE")
    selecting = [policy for policy in selecting if policy["kind"] == "AuthorizationPolicy"]
    allowing = [policy for policy in selecting if policy["spec"]["action"] == "ALLOW"]
    denying = [policy for policy in selecting if policy not in allowing]
    return all(
        not _any_matches(denying, connection, method) and (not allowing or _any_matches(allowing, connection, method))
        for method in ("GET", "POST")
    )


def _mode(policies, port):
    def oldest(in_root, has_selector):
        found = [
            policy
            for policy in policies
            if (policy["metadata"]["namespace"] == ROOT, bool(policy["spec"]["selector"])) == (in_root, has_selector)
        ]
        return min(found, key=lambda policy: policy["metadata"]["creationTimestamp"])["spec"] if found else {}

    workload = oldest(False, True)
    settings = [workload.get("portLevelMtls", {}).get(str(port), {})]
    settings += (spec.get("mtls", {}) for spec in (workload, oldest(False, False), oldest(True, False)))
    return next((setting["mode"] for setting in settings if setting.get("mode", "UNSET") != "UNSET"), "PERMISSIVE")


def _any_matches(policies, connection, method):
    peer = connection.peer

    def like(pattern, text):
        if pattern.startswith("*"):
            return text.endswith(pattern[1:])
        return text.startswith(pattern[:-1]) if pattern.endswith("*") else text == pattern

    def rule_matches(rule, namespace):
        tests = {
            "principals": lambda v: connection.mtls and like(v, f"cluster.local/ns/{peer.namespace}/sa/{peer.account}"),
            "namespaces": lambda v: connection.mtls and like(v, peer.namespace),
            "serviceAccounts": lambda v: (
                connection.mtls and f"{peer.namespace}/{peer.account}" in (v, f"{namespace}/{v}")
            ),
            "ipBlocks": peer.is_in,
            "ports": lambda v: int(v) == connection.port,
            "methods": lambda v: v == method,
        }

        def holds(key, positive, negative):
            return (not positive or any(map(tests[key], positive))) and not any(map(tests[key], negative or ()))

        def any_entry(entries, inner):
            listed = [entry[inner] for entry in entries or [{inner: {}}]]
            return any(all(holds(key, one.get(key), one.get(_negative(key))) for key in tests) for one in listed)

        return (
            any_entry(rule.get("from"), "source")
            and any_entry(rule.get("to"), "operation")
            and all(holds(_ATTRIBUTES[c["key"]], c.get("values"), c.get("notValues")) for c in rule.get("when", ()))
        )

    return any(rule_matches(rule, p["metadata"]["namespace"]) for p in policies for rule in p["spec"]["rules"])
