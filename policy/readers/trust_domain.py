"""Reads TrustDomains.

One that names a bundle endpoint has two bundles: `spec.bundle` to start from, and `status.fetched.bundle`, which the
issuer keeps up to date. The second counts only while `status.fetched.source` is the digest of the spec's `bundle` and
`bundleEndpoint`. So an edit of either takes effect at once, even if the issuer is down.
"""

import hashlib
import json

from identity.bundle import TrustBundle
from identity.bundle_endpoint import MAX_URL_LENGTH, URL, BundleEndpoint, Profile
from identity.bundle_text import read_bundle
from identity.spiffe import InvalidSpiffeIDError, SpiffeID, check_trust_domain
from identity.svid import CertificateError
from policy.addresses import AddressSet
from policy.objects import Ref, TrustDomain
from policy.readers.field import Field
from policy.readers.values import read_networks

MAX_NETWORKS = 1000

_PROFILES = {profile.value: profile for profile in Profile}


def read_trust_domain(ref: Ref, document: Field) -> TrustDomain:
    document.mapping("apiVersion", "kind", "metadata", "spec", "status")
    try:
        check_trust_domain(ref.name)
    except InvalidSpiffeIDError as error:
        document["metadata"]["name"].error(str(error))
    spec = document["spec"].required("a bundle and networks")
    spec.mapping("bundle", "networks", "ambient", "bundleEndpoint", "pollsOurBundle")
    ambient, advice = spec["ambient"].boolean(), "the CIDRs where its workloads live"
    listed = spec["networks"] if ambient else spec["networks"].required(advice)
    networks = AddressSet.of(read_networks(listed.items(most=MAX_NETWORKS, if_empty=f"write {advice}")))
    endpoint = _read_endpoint(spec["bundleEndpoint"])
    bundle = _read_bundle_in_force(ref.name, document, endpoint)
    return TrustDomain(ref, bundle, networks, ambient, endpoint, spec["pollsOurBundle"].boolean())


def source_digest(document: Field) -> str:
    """A digest of the fields that a fetched bundle was derived from."""
    spec, endpoint = document["spec"], document["spec"]["bundleEndpoint"]
    fields = spec["bundle"], *(endpoint[key] for key in ("url", "profile", "spiffeID", "ca"))
    texts = [field.value if isinstance(field.value, str) else None for field in fields]
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()


def fetched_status(document: Field) -> Field | None:
    """`status.fetched`, if it was derived from the present spec."""
    fetched = document["status"]["fetched"]
    return fetched if fetched["source"].value == source_digest(document) else None


def _read_bundle_in_force(name: str, document: Field, endpoint: BundleEndpoint | None) -> TrustBundle:
    given = document["spec"]["bundle"]
    if endpoint is None:
        given.required("its roots, as PEM or a SPIFFE bundle")
    elif endpoint.identity and endpoint.identity.trust_domain == name:
        given.required("its present roots, by which the endpoint's first reply is authenticated")
    fetched = fetched_status(document) if endpoint else None
    if fetched:
        return _read_fetched(name, fetched["bundle"].value, given)
    if endpoint:
        effect = "spec.bundle is used" if given.present else "none of this domain's identities is trusted"
        message = f"is polled only by a cluster's issuer, and not from files; until that has fetched a bundle, {effect}"
        document["spec"]["bundleEndpoint"].warn(message)
    return _read_bundle(name, given)


def _read_endpoint(field: Field) -> BundleEndpoint | None:
    """The CRD refuses whatever is an error here. Any other fault is reported when the endpoint is polled."""
    if not field.mapping("url", "profile", "spiffeID", "ca").present:
        return None
    url = field["url"].required("an https URL").text()
    if isinstance(field["url"].value, str) and not (len(url) <= MAX_URL_LENGTH and URL.fullmatch(url)):
        # It is not quoted, in case it holds a password.
        field["url"].error("is not valid; write https://HOST[:PORT][/PATH] in ASCII, with no user name and no '#'")
    profile = field["profile"].required("https_web or https_spiffe").choice(_PROFILES, Profile.WEB)
    if field["profile"].failed:
        return BundleEndpoint(url, profile)
    misplaced = field["spiffeID" if profile is Profile.WEB else "ca"]
    if misplaced.present:
        misplaced.error(f"does not go with the profile {profile}; remove it")
    if profile is Profile.SPIFFE:
        return BundleEndpoint(url, profile, _read_identity(field["spiffeID"].required("the SPIFFE ID of its server")))
    authorities = field["ca"].text()
    if "PRIVATE KEY" in authorities:
        field["ca"].error("holds a private key, which must now count as disclosed")
    elif isinstance(field["ca"].value, str) and "-----BEGIN CERTIFICATE-----" not in authorities:
        field["ca"].error("holds no PEM certificate; leave it out to trust the public CAs")
    return BundleEndpoint(url, profile, authorities=authorities)


def _read_identity(field: Field) -> SpiffeID | None:
    try:
        identity = SpiffeID.parse(field.text("spiffe://stand/in"))
    except InvalidSpiffeIDError as error:
        field.error(str(error))
        return None
    if not identity.path:
        field.error("names no workload; add a path")
    return identity


def _read_fetched(name: str, text: object, given: Field) -> TrustBundle:
    """A damaged one has no roots. Going back to `spec.bundle` could revive a root that has been revoked since."""
    try:
        return read_bundle(name, str(text).encode(errors="replace")) if text else TrustBundle(name, ())
    except CertificateError as error:
        given.error(f"has given way to status.fetched.bundle, which cannot be used: {error}")
        return TrustBundle(name, ())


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
