"""A lab with a client, its twin and a resolver that says whatever the test wants."""

from tests import manifests as m
from tests.lab.names.resolver import DNS_POD, DNS_SERVICE, Resolver, look_up
from tests.lab.site import CLIENT, SERVER

TWIN, NAME = "shop/twin", "api.example.com"
OUTSIDE = [f"198.51.100.{number}" for number in range(1, 60)]
TO_DNS = m.egress("Allow", m.ANYONE, ports=[{"protocol": protocol, "port": 53} for protocol in ("UDP", "TCP")])


def allow_names(*names, **spec):
    by_name = [m.egress("Allow", *({"domainName": name} for name in names), name="by-name")] if names else []
    return m.identity_policy("shop/out", isolate=["Egress"], egress=[TO_DNS, *by_name], **spec)


class World:
    def __init__(self, site, mesh):
        self.site, self._mesh = site, mesh
        self.apply(allow_names(NAME))
        self.resolver = Resolver(site, DNS_POD, 4)
        self._unused = iter(OUTSIDE)

    def apply(self, *policies, client_account="client"):
        self.site.apply(
            m.node("node-a", ["172.18.0.2", "fd00:18::2"], ["10.244.1.0/24", "fd00:244:1::/64"]),
            m.node("node-b", ["172.18.0.3", "fd00:18::3"], ["10.244.2.0/24", "fd00:244:2::/64"]),
            *(m.namespace("shop", self._mesh), m.namespace("kube-system")),
            *(m.pod(CLIENT, "node-a", account=client_account), m.pod(TWIN, "node-a", account="client")),
            *(m.pod(SERVER, "node-b"), m.pod(DNS_POD, "node-b"), DNS_SERVICE),
            *policies,
        )

    def host(self, name=None, ttl=300):
        """A new outside host that listens, and that the name leads to."""
        address = next(self._unused)
        self.site.listen(address, 8080)
        if name:
            self.resolver.records[name] = [f"{name} {ttl} A {address}"]
        return address

    def look_up(self, name=NAME, **options):
        return look_up(self.site, CLIENT, name, **options)
