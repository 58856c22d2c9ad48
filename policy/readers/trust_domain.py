"""Reads TrustDomains."""

from identity.bundle import TrustBundle
from identity.bundle_text import read_bundle
from identity.spiffe import InvalidSpiffeIDError, check_trust_domain
from identity.svid import CertificateError
from policy.addresses import AddressSet
from policy.objects import Ref, TrustDomain
from policy.readers.field import Field
from policy.readers.values import read_networks

MAX_NETWORKS = 1000


def read_trust_domain(ref: Ref, document: Field) -> TrustDomain:
    document.mapping("apiVersion", "kind", "metadata", "spec", "status")
    try:
        check_trust_domain(ref.name)
    except InvalidSpiffeIDError as error:
        document["metadata"]["name"].error(str(error))
    spec = document["spec"].required("a bundle and networks").mapping("bundle", "networks", "ambient")
    ambient, advice = spec["ambient"].boolean(), "the CIDRs where its workloads live"
    listed = spec["networks"] if ambient else spec["networks"].required(advice)
    networks = listed.items(most=MAX_NETWORKS, if_empty=f"write {advice}")
    bundle = _read_bundle(ref.name, spec["bundle"].required("its roots, as PEM or a SPIFFE bundle"))
    return TrustDomain(ref, bundle, AddressSet.of(read_networks(networks)), ambient)


def _read_bundle(name: str, field: Field) -> TrustBundle:
    """The bundle, with no roots if it is bad. No message quotes the text, in case a private key was pasted there."""
    if isinstance(field.value, str):
        try:
            bundle = read_bundle(name, field.value.encode(errors="replace"))
        except CertificateError as error:
            field.error(f"cannot be used: {error}")
        else:
            if not bundle.roots:
                field.warn("holds no root for X.509-SVIDs, so none of this domain's identities is trusted")
            return bundle
    elif field.present:
        field.error("is not text; write bundle: | and indent the PEM or JSON below it")
    return TrustBundle(name, ())
