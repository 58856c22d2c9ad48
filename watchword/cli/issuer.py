"""`watchword issuer`."""

from datetime import timedelta
from pathlib import Path

import click

from policy.addresses import Network
from watchword.cli import options
from watchword.issuer.main import IssuerSettings, run_issuer
from watchword.sources.installation import Installation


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
) -> None:
    """Run the cluster's certificate authority.

    The issuer signs the agents' certificate requests, and writes the status of policies and TrustDomains. The Helm
    chart runs two replicas, which elect a leader through a Lease.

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
    run_issuer(IssuerSettings(kubeconfig, system_namespace, installation, certificate_lifetime, ca_secret, health_dir))
