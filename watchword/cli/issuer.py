"""`watchword issuer`."""

from datetime import timedelta
from pathlib import Path

import click

from identity.bundle_endpoint import DEFAULT_REFRESH_HINT, MAX_REFRESH_HINT, MIN_REFRESH_HINT, Profile
from policy.addresses import Network
from watchword.cli import options
from watchword.issuer.main import IssuerSettings, run_issuer
from watchword.sources.installation import Installation

PROFILES = click.Choice([profile.value for profile in Profile])


def refresh_hint(text: str) -> timedelta:
    """Parse a duration, which must be one that a partner would follow."""
    hint = options.duration(text)
    if not MIN_REFRESH_HINT <= hint.total_seconds() <= MAX_REFRESH_HINT:
        raise ValueError("write a time from 1s to 1h")
    return hint


@click.command()
@options.kubeconfig
@options.system_namespace
@options.trust_domain
@options.networks(
    "--pod-network",
    "A CIDR that holds pod addresses, as given to the agents. No TrustDomain may overlap it. Repeat it for each one.",
)
@options.networks(
    "--service-network",
    "A CIDR that holds Service addresses, as given to the agents. No TrustDomain may overlap it. Repeat it for each"
    " one.",
)
@options.networks(
    "--node-network",
    "A CIDR in which nodes may claim addresses, as given to the agents. No TrustDomain may overlap it. Repeat it for"
    " each one.",
)
@options.unenrolled_runtime_classes
@options.shared_trust_domain
@options.certificate_lifetime
@click.option(
    "--ca-secret",
    type=options.name,
    help="Sign with the CA in this Secret, which has cert-manager's format. By default the issuer makes its own root.",
)
@click.option(
    "--bundle-server",
    type=PROFILES,
    help="The --profile of the cluster's `watchword bundle-server`, if it has one. With https_spiffe, the issuer signs"
    " that server's certificate.",
)
@click.option(
    "--bundle-refresh-hint",
    type=refresh_hint,
    metavar="DURATION",
    default="5m",
    show_default=True,
    help="That server's --refresh-hint. A new root signs three times this long after partners have fetched it.",
)
@options.health_directory
def issuer(
    kubeconfig: str | None,
    system_namespace: str,
    trust_domain: str,
    pod_networks: tuple[Network, ...],
    service_networks: tuple[Network, ...],
    certificate_lifetime: timedelta,
    ca_secret: str | None,
    health_dir: Path | None,
    unenrolled_runtime_classes: tuple[str, ...] = (),
    node_networks: tuple[Network, ...] = (),
    shared_trust_domain: bool = False,
    bundle_server: str | None = None,
    bundle_refresh_hint: timedelta = timedelta(seconds=DEFAULT_REFRESH_HINT),
) -> None:
    """Run the cluster's certificate authority.

    The issuer signs the agents' certificate requests, writes the status of policies and TrustDomains, and polls
    partners' bundle endpoints. The Helm chart runs two replicas, which elect a leader through a Lease.

    \b
    Example:
      watchword issuer --system-namespace watchword --certificate-lifetime 1h
    """
    installation = Installation(
        trust_domain,
        pod_networks,
        service_networks,
        unenrolled_runtime_classes=unenrolled_runtime_classes,
        node_networks=node_networks,
        shared_trust_domain=shared_trust_domain,
    )
    profile = Profile(bundle_server) if bundle_server else None
    run_issuer(
        IssuerSettings(
            kubeconfig,
            system_namespace,
            installation,
            certificate_lifetime,
            ca_secret,
            health_dir,
            profile,
            bundle_refresh_hint,
        )
    )
