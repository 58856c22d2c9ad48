"""Random policies of Kubernetes' own kinds, and a plain model of NetworkPolicy for the engines that merge it in."""

from tests import manifests as m
from tests.watchword.analysis.importer import worlds as w

PEERS = {"ingress": "from", "egress": "to"}


def random_network_policies(random):
    def peer():
        return random.choice(
            [
                {"podSelector": w.random_selector(random)},
                {"namespaceSelector": {"matchLabels": {"team": "a"}}},
                {"ipBlock": {"cidr": random.choice(w.NETWORKS)}},
            ]
        )

    policies = []
    for number in range(random.choice([0, 0, 1, 2])):
        direction = random.choice(list(PEERS))
        rule = w.optional(random, 0.7, **{PEERS[direction]: lambda: [peer()]})
        rule |= w.optional(random, 0.5, ports=lambda: [{"port": random.choice(w.PORTS)}])
        spec = {"podSelector": w.random_selector(random), "policyTypes": [direction.title()], direction: [rule]}
        policies.append(m.network_policy(f"{random.choice(w.NAMESPACES)}/n{number}", **spec))
    return policies


def random_admin_policies(random):
    def rules(*actions):
        made = []
        for _ in w.some(random, "ab"):
            peer = {"namespaces": random.choice([{}, {"matchLabels": {"team": "b"}}])}
            ports = w.optional(random, 0.5, ports=lambda: [{"portNumber": {"protocol": "TCP", "port": 80}}])
            made.append(m.ingress(random.choice(actions), peer, **ports))
        return made

    subject = {"namespaces": random.choice([{}, {"matchLabels": {"team": "a"}}])}
    admin = m.admin_policy("admin", subject=subject, ingress=rules("Allow", "Allow", "Deny", "Pass"))
    return w.some(random, [admin, m.baseline_policy(ingress=rules("Allow", "Deny", "Deny"))])


def selecting(policies, connection):
    return [
        policy
        for policy in policies
        if policy["metadata"]["namespace"] == connection.subject.namespace
        and connection.direction.title() in policy["spec"]["policyTypes"]
        and w.selects(policy["spec"]["podSelector"], connection.subject.labels)
    ]


def matches(policy, connection, blocks_match=True):
    peer = connection.peer

    def names(entry):
        if "ipBlock" in entry:
            return blocks_match and peer.is_in(entry["ipBlock"]["cidr"])
        if "namespaceSelector" in entry:
            return peer.namespace and w.selects(entry["namespaceSelector"], peer.namespace_labels)
        return peer.namespace == connection.subject.namespace and w.selects(entry["podSelector"], peer.labels)

    (rule,) = policy["spec"][connection.direction]
    on_port = "ports" not in rule or (connection.protocol, connection.port) == ("TCP", rule["ports"][0]["port"])
    return on_port and (PEERS[connection.direction] not in rule or names(rule[PEERS[connection.direction]][0]))
