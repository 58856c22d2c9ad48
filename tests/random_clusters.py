"""Seeded random clusters with every kind of policy. Names and numbers come from small pools, so that rules do match."""

import random

from tests import manifests as m
from tests.federated import local_domain

NAMESPACES = ("red", "green", "blue")
ACCOUNTS = APPS = ("web", "api", "db")
PORTS = (80, 81, 82, 443, 5000, 65535)
PORT_NAMES = ("http", "dns")
PROTOCOLS = ("TCP", "TCP", "UDP", "SCTP")
NODES = {"node-a": 1, "node-b": 2}
OUTSIDE = ("203.0.113.7", "198.51.100.9", "2001:db8::7", "10.244.1.200")  # the last is an unowned pod address
NETWORKS = (
    *(
        "0.0.0.0/0",
        "10.244.1.0/24",
        "10.244.0.0/16",
        "10.244.2.10/31",
        "203.0.113.0/24",
        "172.18.0.3/32",
        "128.0.0.0/1",
    ),
    *("::/0", "fd00:1::/64", "2001:db8::/32", "fd00:2::10/127"),
)
BLOCKS = (
    {"cidr": "0.0.0.0/0", "except": ["10.244.1.0/24", "203.0.113.7/32"]},
    {"cidr": "10.244.0.0/16", "except": ["10.244.2.11/32"]},
    {"cidr": "::/0", "except": ["fd00:1::/64"]},
    *({"cidr": network} for network in NETWORKS),
)


class RandomCluster:
    ports = PORTS

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._makers = {
            **{f"node {name}": (self._node, name) for name in NODES},
            **{f"namespace {name}": (self._namespace, name) for name in NAMESPACES},
            **{f"account {name}": (self._account, name) for name in NAMESPACES},
            **{f"pod {number}": (self._pod, number) for number in range(9)},
            **{f"service {name} {number}": (self._service, name, number) for name in NAMESPACES for number in (0, 1)},
            **{f"slice {name}": (self._slice, name) for name in NAMESPACES},
            **{f"np {name} {number}": (self._network_policy, name, number) for name in NAMESPACES for number in (0, 1)},
            **{
                f"ip {name} {number}": (self._identity_policy, name, number) for name in NAMESPACES for number in (0, 1)
            },
            **{f"cip {number}": (self._cluster_identity_policy, number) for number in range(2)},
            **{f"anp {number}": (self._admin_policy, number) for number in range(2)},
            **{f"cnp {number}": (self._cluster_network_policy, number) for number in range(3)},
            "banp": (self._baseline_policy,),
        }
        self._slots = {}
        for slot in self._makers:
            self._remake(slot)

    @property
    def documents(self):
        return [each for each in self._slots.values() if each]

    def change(self, count):
        """Create, edit or delete some objects."""
        for slot in self.random.sample(list(self._makers), count):
            self._remake(slot)

    def connections(self, count):
        """Random (source, destination, protocol, port), of one address family and with a pod at one end or both."""
        live = [each for each in self.documents if each["kind"] == "Pod" and each["status"]["phase"] == "Running"]
        pods = [entry["ip"] for each in live for entry in each["status"]["podIPs"]]
        others = [*OUTSIDE, *(address for number in NODES.values() for address in _node_addresses(number))]
        found = set()
        while len(found) < count:
            ends = [self._pick(pods), self._pick(pods if self._chance(0.7) else others)]
            self.random.shuffle(ends)
            if (":" in ends[0]) == (":" in ends[1]):
                found.add((*ends, self._pick(PROTOCOLS), self._pick(self.ports)))
        return sorted(found)

    def identity_rule(self, direction, action):
        peers, exceptions = ("from", "exceptFrom") if direction == "ingress" else ("to", "exceptTo")
        rule = {"action": action, peers: self._some(self._identity_peer, direction)}
        rule |= self._maybe(0.3, exceptions, self._some(self._identity_peer, direction))
        rule |= self._maybe(0.5, "ports", self._some(self._identity_port))
        return rule | self._maybe(0.3 if (direction, action) == ("ingress", "Allow") else 0, "allowPlaintext", True)

    def _remake(self, slot):
        make, *arguments = self._makers[slot]
        presence = {"node": 1, "namespace": 0.9, "pod": 0.95, "np": 0.25}.get(slot.split()[0], 0.5)
        self._slots[slot] = make(*arguments) if self._chance(presence) else None

    def _chance(self, probability):
        return self.random.random() < probability

    def _pick(self, options):
        return self.random.choice(options)

    def _some(self, make, *arguments, least=1):
        return [make(*arguments) for _ in range(self.random.randint(least, 3))]

    def _maybe(self, probability, key, value):
        return {key: value} if self._chance(probability) else {}

    def _node(self, name):
        number = NODES[name]
        return m.node(
            name, _node_addresses(number), [f"10.244.{number}.0/24", f"fd00:{number}::/64"], app=self._pick(APPS)
        )

    def _namespace(self, name):
        mesh, access = self._pick((None, "audit", "audit", "enforce")), self._pick((None, None, None, "Open", "Closed"))
        return m.namespace(name, mesh, access, app=self._pick(APPS))

    def _account(self, namespace):
        return m.service_account(f"{namespace}/{self._pick(ACCOUNTS)}", self._pick(("disabled", "audit", "enforce")))

    def _pod(self, number):
        name, on = self._pick(list(NODES.items()))
        host = self._chance(0.08)
        addresses = _node_addresses(on) if host else [f"10.244.{on}.{10 + number}", f"fd00:{on}::{10 + number}"]
        return m.pod(
            f"{NAMESPACES[number % 3]}/pod{number}",
            name,
            *self._pick((addresses, addresses, addresses[:1], addresses[1:])),
            account=self._pick(ACCOUNTS),
            ports=[(each, self._pick(self.ports), self._pick(PROTOCOLS)) for each in PORT_NAMES if self._chance(0.8)],
            phase="Succeeded" if self._chance(0.05) else "Running",
            host=host,
            app=self._pick(APPS),
        )

    def _service(self, namespace, number):
        ports = self._some(
            lambda: {"port": 1, "protocol": self._pick(PROTOCOLS), "targetPort": self._pick(self.ports + PORT_NAMES)}
        )
        selector = {"app": self._pick(APPS)} if self._chance(0.8) else None
        return m.service(f"{namespace}/s{number}", selector, ports, self._pick((None, "Open", "Closed", "Inherit")))

    def _slice(self, namespace):
        return m.endpoint_slice(
            f"{namespace}/s0", self.random.sample([*OUTSIDE, "172.18.0.2"], 2), self._pick(self.ports)
        )

    def _selector(self):
        expressions = [
            {"key": "app", "operator": self._pick(("In", "NotIn")), "values": self.random.sample(APPS, 2)},
            {"key": "app", "operator": self._pick(("Exists", "DoesNotExist"))},
        ]
        return self._pick(({}, m.apps(self._pick(APPS)), {"matchExpressions": [self._pick(expressions)]}))

    def _range(self):
        return sorted(self.random.sample(self.ports, 2))

    def _port(self):
        first, last = self._range()
        forms = ({}, {"port": first}, {"port": first, "endPort": last}, {"port": self._pick(PORT_NAMES)})
        return {"protocol": self._pick(PROTOCOLS), **self._pick(forms)}

    def _directions(self):
        return self._pick((["Ingress"], ["Egress"], ["Ingress", "Egress"]))

    def _network_policy(self, namespace, number):
        def peer():
            both = {"podSelector": self._selector(), "namespaceSelector": self._selector()}
            return self._pick((both, *({key: value} for key, value in both.items()), {"ipBlock": self._pick(BLOCKS)}))

        def rule(key):
            return self._maybe(0.8, key, self._some(peer)) | self._maybe(0.5, "ports", self._some(self._port))

        spec = {"ingress": self._some(rule, "from", least=0), "egress": self._some(rule, "to", least=0)}
        spec |= self._maybe(0.7, "policyTypes", self._directions())
        return m.network_policy(f"{namespace}/np{number}", podSelector=self._selector(), **spec)

    def _pods(self):
        pods = {"namespaceSelector": self._selector(), "podSelector": self._selector()}
        return self._pick(({"namespaces": self._selector()}, {"pods": pods}))

    def _admin_spec(self, actions, ports_key, port, domains=True):
        def destination():
            if domains and self._chance(0.02):
                return {"domainNames": ["example.org"]}
            return self._pick(
                (self._pods(), {"nodes": self._selector()}, {"networks": self.random.sample(NETWORKS, 2)})
            )

        def rule(key, peer):
            action, peers = self._pick(actions), self._some(peer)
            if action in ("Deny", "Pass"):  # only an Allow may have names
                peers = [{"networks": ["203.0.113.0/24"]} if "domainNames" in each else each for each in peers]
            return {"action": action, key: peers} | self._maybe(0.8, ports_key, self._some(port))

        ingress, egress = self._some(rule, "from", self._pods, least=0), self._some(rule, "to", destination, least=0)
        return {"subject": self._pods(), "ingress": ingress, "egress": egress}

    def _anp_port(self):
        (start, end), protocol = self._range(), self._pick(PROTOCOLS)
        number, span = {"protocol": protocol, "port": end}, {"protocol": protocol, "start": start, "end": end}
        return self._pick(({"portNumber": number}, {"portRange": span}, {"namedPort": self._pick(PORT_NAMES)}))

    def _cnp_port(self):
        start, end = self._range()
        port = {"destinationPort": self._pick(({"number": start}, {"range": {"start": start, "end": end}}))}
        return {self._pick(PROTOCOLS).lower(): port} if self._chance(0.8) else {"destinationNamedPort": "http"}

    def _admin_policy(self, number):
        spec = self._admin_spec(("Allow", "Deny", "Pass"), "ports", self._anp_port)
        return m.admin_policy(f"anp{number}", self.random.randrange(3), **spec)

    def _baseline_policy(self):
        return m.baseline_policy(**self._admin_spec(("Allow", "Deny"), "ports", self._anp_port, domains=False))

    def _cluster_network_policy(self, number):
        spec = self._admin_spec(("Accept", "Deny", "Pass"), "protocols", self._cnp_port)
        return m.cluster_network_policy(
            f"cnp{number}", self._pick(("Admin", "Baseline")), self.random.randrange(3), **spec
        )

    def _identity_peer(self, direction):
        namespace, name = self._pick(NAMESPACES), self._pick(ACCOUNTS)
        peers = [
            m.account(f"{namespace}/{name}"),
            {"namespace": namespace},
            {"spiffeID": f"spiffe://cluster.local/ns/{namespace}/sa/{name}"},
            {"trustDomain": self._pick(("cluster.local", "other.example"))},
            {"cidr": self._pick(NETWORKS)},
            {"group": self._pick(("Nodes", "Anonymous", "Plaintext", "Plaintext", "Anyone"))},
        ]
        services = [{"service": {"namespace": namespace, "name": each}} for each in ("s0", "s1")]
        return self._pick(peers + services if direction == "egress" else peers)

    def _identity_port(self):
        port = self._port()
        return port | ({"except": [port["endPort"]]} if "endPort" in port and self._chance(0.5) else {})

    def _identity_spec(self):
        def rule(direction):
            return self.identity_rule(direction, self._pick(("Allow", "Allow", "Deny")))

        rules = {direction: self._some(rule, direction, least=0) for direction in ("ingress", "egress")}
        return rules | self._maybe(0.15, "mode", "Audit")

    def _identity_policy(self, namespace, number):
        spec = self._identity_spec() | self._maybe(0.3, "isolate", self._directions())
        spec |= self._maybe(0.6, "subject", {"serviceAccounts": self.random.sample(ACCOUNTS, 2)})
        return m.identity_policy(f"{namespace}/ip{number}", **spec)

    def _cluster_identity_policy(self, number):
        subjects = (
            {"namespaces": self.random.sample(NAMESPACES, 2)},
            {"serviceAccounts": [{"namespace": each, "name": self._pick(ACCOUNTS)} for each in NAMESPACES]},
            {"allNamespaces": True, "exceptNamespaces": [self._pick(NAMESPACES)]},
        )
        spec = self._identity_spec() | self._maybe(0.3, "defaultDeny", self._directions())
        return m.cluster_identity_policy(f"cip{number}", subject=self._pick(subjects), **spec)


class RandomMeshes(RandomCluster):
    """Beside other meshes: most Namespaces are Istio's or Linkerd's, pods may be ambient, and rules name port 15008."""

    ports = (80, 81, 443, 15008, 65535)

    def __init__(self, seed):
        super().__init__(seed)
        self._makers["domain"] = (self._domain,)
        self._slots["domain"] = self._domain()

    def _domain(self):
        return local_domain() if self._chance(0.85) else None

    def _namespace(self, name):
        made = super()._namespace(name)
        if name == "red":  # so that some pods are enrolled
            return m.namespace(name, self._pick(("audit", "enforce")), app=self._pick(APPS))
        if self._chance(0.1):
            return m.annotated(made, {"linkerd.io/inject": "enabled"})
        made["metadata"]["labels"] |= self._pick((m.AMBIENT, m.AMBIENT, m.AMBIENT, {"istio-injection": "enabled"}, {}))
        return made

    def _slice(self, namespace):
        numbers = range(NAMESPACES.index(namespace), 9, 3)  # of the namespace's own pods
        addresses = [f"10.244.{on}.{10 + self._pick(numbers)}" for on in NODES.values()]
        return m.endpoint_slice(f"{namespace}/s0", addresses, self._pick(self.ports))

    def _pod(self, number):
        made = super()._pod(number)
        if self._chance(0.75):
            return m.annotated(made)
        made["metadata"]["labels"] |= self._pick((m.NOT_AMBIENT, {}))
        return made


class RandomNames(RandomCluster):
    """Most egress Allow rules have DNS names."""

    patterns = ("example.org", "*.example.org", "api.example.org", "*.cdn.example.org", "other.example")

    def identity_rule(self, direction, action):
        rule = super().identity_rule(direction, action)
        if (direction, action) == ("egress", "Allow") and self._chance(0.8):
            rule["to"] = [{"domainName": self._pick(self.patterns)}, *rule["to"][1:]]
        return rule

    def _admin_spec(self, actions, ports_key, port, domains=True):
        spec = super()._admin_spec(actions, ports_key, port, domains)
        for rule in spec["egress"]:
            if domains and rule["action"] in ("Allow", "Accept") and self._chance(0.5):
                rule["to"][0] = {"domainNames": self.random.sample(self.patterns, 2)}
        return spec


def _node_addresses(number):
    return [f"172.18.0.{1 + number}", f"fd00:172::{1 + number}"]
