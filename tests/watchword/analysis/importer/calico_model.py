"""Random Calico policies, and a plain model of what its agent does with them."""

import math

from tests import manifests as m
from tests.watchword.analysis.importer import kubernetes_model
from tests.watchword.analysis.importer import worlds as w

# Each selector, with what it means. The last two lists are for Namespaces' and ServiceAccounts' labels.
SELECTORS = {
    "all()": lambda labels: True,
    "app == 'web'": lambda labels: labels.get("app") == "web",
    'app=="db"': lambda labels: labels.get("app") == "db",
    "app != 'db'": lambda labels: labels.get("app") != "db",
    "app in {'web', 'api'}": lambda labels: labels.get("app") in ("web", "api"),
    "has(app) && app not in {'web'}": lambda labels: labels.get("app", "web") != "web",
    "app == 'db' || app starts with 'a' && version == 'v1'": lambda labels: (
        labels.get("app") == "db" or (labels.get("app") == "api" and labels.get("version") == "v1")
    ),
    "!(app contains 'b' || !has(version))": lambda labels: "b" not in labels.get("app", "") and "version" in labels,
    "projectcalico.org/namespace == 'bank'": lambda labels: labels.get("projectcalico.org/namespace") == "bank",
    "office == 'yes'": lambda labels: labels.get("office") == "yes",
}
NAMESPACE_SELECTORS = {
    "all()": lambda end: bool(end.namespace),
    "global()": lambda end: not end.namespace,
    "team == 'a'": lambda end: end.namespace_labels.get("team") == "a",
    "projectcalico.org/name in {'bank'}": lambda end: end.namespace == "bank",
    "kubernetes.io/metadata.name starts with 'shop'": lambda end: end.namespace.startswith("shop"),
}
ACCOUNT_SELECTORS = {"role == 'x'": lambda end: end.account_labels.get("role") == "x"}


def calico(kind, name, labels=None, **spec):
    return m.document("projectcalico.org/v3", kind, name, labels, spec=spec)


def random_policies(random):
    def entity():
        return w.optional(random, 0.4, selector=lambda: random.choice(list(SELECTORS))) | w.optional(
            random,
            0.11,
            notSelector=lambda: random.choice(list(SELECTORS)),
            namespaceSelector=lambda: random.choice(list(NAMESPACE_SELECTORS)),
            serviceAccounts=lambda: random.choice([{"names": w.some(random, w.APPS)}, {"selector": "role == 'x'"}]),
            nets=lambda: [random.choice(w.NETWORKS)],
            notNets=lambda: [random.choice(w.NETWORKS)],
        )

    def rule(direction):
        made = {"action": random.choice(["Allow"] * 4 + ["Deny", "Deny", "Pass"])}
        own = w.optional(random, 0.1, selector=lambda: random.choice(list(SELECTORS)))
        made["source"], made["destination"] = (entity(), own) if direction == "ingress" else (own, entity())
        if random.random() < 0.6:
            made["protocol"] = random.choice(["TCP"] * 5 + ["UDP", "UDP", 6, "ICMP"])
            if made["protocol"] != "ICMP" and random.random() < 0.7:
                key = random.choice(["ports", "ports", "ports", "notPorts"])
                made["destination"][key] = w.some(random, [*w.PORTS, "80:443", "main"])
        return made | w.optional(random, 0.05, notProtocol=lambda: "UDP", ipVersion=lambda: 4)

    policies = [
        calico("Tier", "security", order=random.choice([10, 2_000_000]), defaultAction=random.choice(["Deny", "Pass"])),
        calico("GlobalNetworkSet", "office", {"office": "yes"}, nets=["192.0.2.8/30"]),
        calico("NetworkSet", "shop/partner", {"app": "web"}, nets=["10.9.9.9"]),
    ]
    for number in range(random.randint(1, 3)):
        directions = w.some(random, ["ingress", "egress"], random.choice([1, 1, 2]))
        spec = {direction: [rule(direction) for _ in range(random.randint(1, 3))] for direction in directions}
        spec |= w.optional(
            random, 0.7, selector=lambda: random.choice(list(SELECTORS)), order=lambda: random.choice([5, 2e3])
        )
        spec |= w.optional(random, 0.3, tier=lambda: "security", types=lambda: w.some(random, ["Ingress", "Egress"]))
        spec |= w.optional(random, 0.1, serviceAccountSelector=lambda: "role == 'x'")
        if random.random() < 0.6:
            policies.append(calico("NetworkPolicy", f"{random.choice(w.NAMESPACES)}/p{number}", **spec))
        else:
            spec |= w.optional(random, 0.3, namespaceSelector=lambda: random.choice(list(NAMESPACE_SELECTORS)[2:]))
            policies.append(calico("GlobalNetworkPolicy", f"p{number}", **spec))
    return policies


def allows(policies, network_policies, namespaces, connection):
    sets = policies[1:3], namespaces
    subject, direction = connection.subject, connection.direction
    tiers = {"default": {"order": 1_000_000}} | {"security": policies[0]["spec"]}
    for name, tier in sorted(tiers.items(), key=lambda entry: entry[1]["order"]):
        verdicts = []  # for each policy that selects the pod, its order and the action of its first matching rule
        for policy in policies[3:]:
            spec, namespace = policy["spec"], policy["metadata"].get("namespace")
            types = spec.get("types") or [key.title() for key in ("ingress", "egress") if key in spec]
            if (
                spec.get("tier", "default") == name
                and direction.title() in types
                and _selects(spec, namespace, subject)
            ):
                rules = [rule for rule in spec.get(direction, ()) if _matches(sets, rule, namespace, connection)]
                verdicts.append((spec.get("order", math.inf), policy["metadata"]["name"], rules and rules[0]["action"]))
        if name == "default":
            selecting = kubernetes_model.selecting(network_policies, connection)
            verdicts += ((1000, "", kubernetes_model.matches(p, connection) and "Allow") for p in selecting)
        actions = [action for *_, action in sorted(verdicts, key=lambda verdict: verdict[:2]) if action]
        action = actions[0] if actions else tier.get("defaultAction", "Deny") if verdicts else "Pass"
        if action != "Pass":
            return action == "Allow"
    return True


def _labels(end):
    return end.labels | ({"projectcalico.org/namespace": end.namespace} if end.namespace else {})


def _selects(spec, namespace, pod):
    return (
        namespace in (None, pod.namespace)
        and SELECTORS[spec.get("selector", "all()")](_labels(pod))
        and NAMESPACE_SELECTORS[spec.get("namespaceSelector", "all()")](pod)
        and ("serviceAccountSelector" not in spec or ACCOUNT_SELECTORS[spec["serviceAccountSelector"]](pod))
    )


def _matches(sets, rule, namespace, connection):
    def is_on(ports):
        named = connection.server.ports if connection.protocol == "TCP" else {}
        return any(80 <= connection.port <= 443 if p == "80:443" else named.get(p, p) == connection.port for p in ports)

    protocol, destination = connection.protocol or "ICMP", rule["destination"]
    client = connection.peer if connection.direction == "ingress" else connection.subject
    return (
        {6: "TCP"}.get(rule.get("protocol"), rule.get("protocol", protocol)) == protocol
        and rule.get("notProtocol") != protocol
        and ("ipVersion" not in rule or connection.peer.is_in("0.0.0.0/0"))
        and is_on(destination.get("ports", [connection.port]))
        and not is_on(destination.get("notPorts", ()))
        and _entity_matches(sets, rule["source"], namespace, client)
        and _entity_matches(sets, destination, namespace, connection.server)
    )


def _entity_matches(sets, entity, namespace, end):
    # Whatever has the address: a pod, or a network set.
    holders = [end] if end.namespace else []
    network_sets, namespaces = sets
    for found in network_sets:
        if end.is_in(*found["spec"]["nets"]):
            own = found["metadata"].get("namespace", "")
            holders.append(w.End("", own, labels=found["metadata"]["labels"], namespace_labels=namespaces.get(own, {})))

    tests = [lambda holder: SELECTORS[entity["selector"]](_labels(holder))] if "selector" in entity else []
    accounts = entity.get("serviceAccounts", {})
    tests += [lambda holder: holder.account in accounts["names"]] if "names" in accounts else []
    tests += [ACCOUNT_SELECTORS[accounts["selector"]]] if "selector" in accounts else []
    if "namespaceSelector" in entity:
        tests.append(NAMESPACE_SELECTORS[entity["namespaceSelector"]])
    elif namespace and (tests or "notSelector" in entity):
        tests.append(lambda holder: holder.namespace == namespace)
    excluded = entity.get("notNets", ())
    return (
        (not tests or any(all(test(holder) for test in tests) for holder in holders))
        and not ("notSelector" in entity and any(SELECTORS[entity["notSelector"]](_labels(h)) for h in holders))
        and end.is_in(*entity.get("nets", [end.address]))
        and all((":" in network) == (":" in end.address) and not end.is_in(network) for network in excluded)
    )
