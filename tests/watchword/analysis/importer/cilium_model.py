"""Random Cilium policies, and a plain model of what its agent does with them."""

from tests import manifests as m
from tests.watchword.analysis.importer import kubernetes_model
from tests.watchword.analysis.importer import worlds as w

NAMESPACE, ACCOUNT = "io.kubernetes.pod.namespace", "io.cilium.k8s.policy.serviceaccount"
TEAM = "io.cilium.k8s.namespace.labels.team"


def cilium(name, **spec):
    kind = "CiliumNetworkPolicy" if "/" in name else "CiliumClusterwideNetworkPolicy"
    return m.document("cilium.io/v2", kind, name, spec=spec)


def random_policies(random):
    def selector():
        made = w.random_selector(random)
        values = {NAMESPACE: w.NAMESPACES, ACCOUNT: w.APPS, TEAM: "ab"}
        for key in values:
            if random.random() < 0.15:
                made.setdefault("matchLabels", {})[random.choice(["", "k8s:", "any:"]) + key] = random.choice(
                    values[key]
                )
        return made

    def rule(direction, may_have_http):
        peers = {
            "Endpoints": lambda: [selector() for _ in w.some(random, "ab")],
            "Entities": lambda: w.some(random, ["world", "cluster", "all", "host", "remote-node"]),
            "CIDR": lambda: w.some(random, w.NETWORKS),
            "CIDRSet": lambda: [{"cidr": "0.0.0.0/0", "except": ["192.0.2.8/30"]}],
        }
        kind = random.choice(["Endpoints"] * 3 + list(peers) + [None])
        made = {kubernetes_model.PEERS[direction] + kind: peers[kind]()} if kind else {}
        if random.random() < 0.6:
            port = random.choice(
                [{"port": str(number)} for number in (*w.PORTS, "main")] + [{"port": "80", "endPort": 443}]
            )
            port |= w.optional(random, 0.7, protocol=lambda: random.choice(["TCP", "TCP", "UDP", "ANY"]))
            http = w.optional(random, 0.1 * may_have_http, rules=lambda: {"http": [{"method": "GET"}]})
            made["toPorts"] = [{"ports": [port], **http}]
        return made

    policies = []
    for number in range(random.randint(1, 2)):
        spec = {"endpointSelector": w.random_selector(random)}
        for key in w.some(random, ["ingress", "ingress", "egress", "ingressDeny", "egressDeny"]):
            direction = key.removesuffix("Deny")
            spec[key] = [rule(direction, key == direction) for _ in w.some(random, "ab")]
            if random.random() < 0.25:
                spec["enableDefaultDeny"] = {direction: False}
        policies.append(cilium(random.choice([*(f"{name}/" for name in w.NAMESPACES), ""]) + f"p{number}", **spec))
    return policies


def allows(policies, network_policies, connection, otherwise):
    """Whether Cilium allows every request on the connection. `otherwise` answers if no policy of Cilium's applies."""
    subject, direction = connection.subject, connection.direction
    allowed = denied = isolated = applies = False
    for policy in policies:
        spec, namespace = policy["spec"], policy["metadata"].get("namespace")
        allowing, denying = spec.get(direction, []), spec.get(f"{direction}Deny", [])
        if namespace in (None, subject.namespace) and w.selects(spec["endpointSelector"], subject.labels):
            applies |= bool(allowing or denying)
            isolated |= spec.get("enableDefaultDeny", {}).get(direction, bool(allowing or denying))
            allowed |= any(_matches(rule, namespace, connection) for rule in allowing)
            denied |= any(_matches(rule, namespace, connection) for rule in denying)
    if not applies:
        return otherwise()
    native = kubernetes_model.selecting(network_policies, connection)
    allowed |= any(kubernetes_model.matches(policy, connection, _is_world(connection.peer)) for policy in native)
    return not denied and (allowed or not (isolated or native))


def _is_world(end):
    return not end.namespace and end.address != w.OTHER_NODE


def _matches(rule, namespace, connection):
    peer = connection.peer

    def selected(selector):
        wanted = {key.rpartition(":")[2]: value for key, value in selector.get("matchLabels", {}).items()}
        if namespace and not wanted.keys() & {NAMESPACE, TEAM}:
            wanted[NAMESPACE] = namespace
        labels = peer.labels | {
            NAMESPACE: peer.namespace,
            ACCOUNT: peer.account,
            TEAM: peer.namespace_labels.get("team"),
        }
        return peer.namespace and w.selects(selector | {"matchLabels": wanted}, labels)

    def is_on(entry):
        (port,) = entry["ports"]
        named = connection.server.ports if connection.protocol == "TCP" else {}
        first = named.get("main", -1) if port["port"] == "main" else int(port["port"])
        on_protocol = connection.protocol and port.get("protocol", "ANY") in ("ANY", connection.protocol)
        return on_protocol and first <= connection.port <= port.get("endPort", first) and "rules" not in entry

    entities = {"all": True, "world": _is_world(peer), "cluster": not _is_world(peer), "host": False}
    tests = {
        "Endpoints": selected,
        "Entities": (entities | {"remote-node": peer.address == w.OTHER_NODE}).get,
        "CIDR": lambda network: _is_world(peer) and peer.is_in(network),
        "CIDRSet": lambda entry: _is_world(peer) and peer.is_in(entry["cidr"]) and not peer.is_in(*entry["except"]),
    }
    prefix = kubernetes_model.PEERS[connection.direction]
    return bool(rule) and all(
        any(map(is_on if key == "toPorts" else tests[key.removeprefix(prefix)], values)) for key, values in rule.items()
    )
