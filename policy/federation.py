"""The foreign trust domains in force, and where their workloads live."""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from identity.bundle import TrustBundle
from policy.addresses import Address, AddressSet
from policy.objects import Ref, TrustDomain

HBONE_PORT = 15008


class Federation(Struct, frozen=True):
    domains: tuple[TrustDomain, ...] = ()
    networks: AddressSet = AddressSet()
    refusals: dict[Ref, str] = {}

    @classmethod
    def of(cls, wanted: Iterable[TrustDomain], local_domain: str | None, local_addresses: AddressSet) -> Self:
        """A domain that overlaps the cluster keeps the rest of its networks, with no root to vouch for them.

        A node can cause an overlap by what it reports. That must not turn every pod's traffic there into plaintext.
        """
        domains, refusals = [], {}
        for domain in sorted(wanted, key=lambda each: each.ref):
            outside = domain.networks - local_addresses
            if domain.ref.name == local_domain:
                refusals[domain.ref] = "its name is the local trust domain's, for which no foreign root may vouch"
            elif overlap := next((domain.networks - outside).members(), None):
                refusals[domain.ref] = f"its networks overlap the cluster's pods, Services or nodes at {overlap}"
                domains.append(replace(domain, bundle=TrustBundle(domain.ref.name, ()), networks=outside))
            else:
                domains.append(domain)
        return cls(tuple(domains), AddressSet.union(each.networks for each in domains), refusals)

    def bundles_at(self, address: Address) -> tuple[TrustBundle, ...]:
        """Those of the domains whose workloads may have this address. Domains can share a network."""
        return tuple(each.bundle for each in self.domains if address in each.networks)

    def bundle_of(self, trust_domain: str, address: Address) -> TrustBundle | None:
        return next((each for each in self.bundles_at(address) if each.trust_domain == trust_domain), None)
