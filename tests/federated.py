"""Foreign trust domains for tests that send no packets."""

import random
from datetime import UTC, datetime, timedelta
from ipaddress import ip_network

from identity.authority import ROOT_LIFETIME, CertificateAuthority
from identity.bundle_text import to_pem
from tests import manifests as m

PARTNER, OTHER = "partner.example", "other.example"
ROOT = CertificateAuthority.generate(PARTNER).root
EXPIRED = CertificateAuthority.generate(PARTNER, datetime.now(UTC) - ROOT_LIFETIME - timedelta(days=1)).root
BILLING, LEDGER = (f"spiffe://{PARTNER}/{name}" for name in ("billing", "ledger"))

# What random rules name, and what none does.
NAMED = (BILLING, LEDGER, f"spiffe://{OTHER}/billing")
IDENTITIES = (*NAMED, f"spiffe://{PARTNER}/unnamed", f"spiffe://{OTHER}/unnamed")
ADDRESSES = list(ip_network("198.51.100.0/28"))
PORTS = range(79, 85)


def partner(*networks, name=PARTNER, roots=(ROOT,)):
    return m.trust_domain(name, to_pem(roots), *networks or ["198.51.100.0/24"])


def local_domain(*networks, ambient=True):
    """A TrustDomain with the local name."""
    spec = {"bundle": to_pem([ROOT]), "ambient": ambient} | ({"networks": list(networks)} if networks else {})
    return m.document("watchword.dev/v1alpha1", "TrustDomain", "cluster.local", spec=spec)


def random_federation(seed):
    """Three pods, two domains that share some of ADDRESSES, and rules that name PORTS but for the first and last."""
    chance = random.Random(seed)

    def cidr():
        return str(ip_network((chance.choice(ADDRESSES), chance.randint(29, 32)), strict=False))

    def ports():
        first = chance.choice(PORTS[1:-1])
        entry = {
            "port": first,
            "endPort": chance.randint(first, PORTS[-2]),
            "protocol": chance.choice(["TCP"] * 3 + ["UDP"]),
        }
        return {"ports": [entry]} if chance.random() < 0.7 else {}

    def rule(make, exceptions, *more):
        peers = [*({"spiffeID": each} for each in NAMED), {"trustDomain": PARTNER}, {"cidr": cidr()}, *more]
        peers += ({"group": group} for group in ("Anonymous", "Plaintext", "Anyone"))
        spared = {exceptions: [chance.choice(peers)]} if chance.random() < 0.3 else {}
        return make(chance.choice(["Allow", "Allow", "Deny"]), *chance.sample(peers, 2), **ports(), **spared)

    service = {"service": {"namespace": "shop", "name": "far"}}
    documents = [
        m.namespace("shop", "enforce"),
        *map(m.pod, ("shop/web", "shop/api", "plain/job")),
        partner("198.51.100.0/29", "198.51.100.8/31"),
        partner("198.51.100.8/30", name=OTHER),
        m.service("shop/far", None, [{"port": 1}]),
        m.endpoint_slice("shop/far", [str(chance.choice(ADDRESSES))], chance.choice(PORTS[1:-1])),
    ]
    for pod in ("shop/web", "shop/api", "plain/job"):
        ingress = [rule(m.ingress, "exceptFrom") for _ in range(3)]
        egress = [rule(m.egress, "exceptTo", service) for _ in range(3)]
        subject, isolate = {"serviceAccounts": [pod.partition("/")[2]]}, ["Ingress", "Egress"]
        documents.append(m.identity_policy(pod, subject=subject, isolate=isolate, ingress=ingress, egress=egress))
    blocks = {key: [{key: [{"ipBlock": {"cidr": cidr()}}], **ports()} for _ in range(3)] for key in ("from", "to")}
    return [*documents, m.network_policy("shop/web", "web", ingress=blocks["from"], egress=blocks["to"])]
