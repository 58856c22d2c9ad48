"""The TrustDomains in force: whose roots are trusted over HBONE, and at which addresses."""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from identity.bundle import TrustBundle
from policy.addresses import Address, AddressSet
from policy.objects import Ref, TrustDomain

HBONE_PORT = 15008


class Federation(Struct, frozen=True):
    """The TrustDomain objects, after each has been checked against the cluster."""

    domains: tuple[TrustDomain, ...] = ()
    networks: AddressSet = AddressSet()  # of all the domains
    refusals: dict[Ref, str] = {}  # why a domain's roots are not trusted, for each one that is refused
    ambient: TrustBundle | None = None  # the roots for this cluster's ambient pods. None if no domain covers those

    @classmethod
    def of(
        cls, wanted: Iterable[TrustDomain], local_domain: str | None, local_addresses: AddressSet, shared: bool = False
    ) -> Self:
        """Accept each domain, unless its networks overlap the local addresses, or its name is wrong for it.

        A domain may have the local domain's name only if that is `shared` with another mesh, and only such a domain
        may cover ambient pods.

        A domain that overlaps loses its roots but keeps the rest of its networks, so that connections there fail. A
        node can cause an overlap by the addresses that it reports, and that must not turn the traffic into plaintext.
        """
        domains, refusals, ambient = [], {}, None
        for domain in sorted(wanted, key=lambda domain: domain.ref):
            outside = domain.networks - local_addresses
            is_local = domain.ref.name == local_domain
            if is_local and not shared:
                refusals[domain.ref] = "its name is the local trust domain's, for which no foreign root may vouch"
                continue
            if overlap := next((domain.networks - outside).members(), None):
                refusals[domain.ref] = f"its networks overlap the cluster's pods, Services or nodes at {overlap}"
            elif domain.ambient and not is_local:
                refusals[domain.ref] = "it covers ambient pods, and its name is not the local trust domain's"
            rootless = replace(domain, bundle=TrustBundle(domain.ref.name, ()), networks=outside)
            domains.append(rootless if domain.ref in refusals else domain)
            if domain.ambient and is_local:
                ambient = domains[-1].bundle
        return cls(tuple(domains), AddressSet.union(domain.networks for domain in domains), refusals, ambient)

    def bundles_at(self, address: Address) -> tuple[TrustBundle, ...]:
        """The bundles of the domains whose workloads may have this address. Several domains can share a network."""
        return tuple(domain.bundle for domain in self.domains if address in domain.networks)

    def bundle_of(self, trust_domain: str, address: Address) -> TrustBundle | None:
        """A domain's bundle, if its workloads may have this address."""
        return next((bundle for bundle in self.bundles_at(address) if bundle.trust_domain == trust_domain), None)
