"""`watchword issuer`."""

from datetime import timedelta
from pathlib import Path

import click

from identity.bundle_endpoint import DEFAULT_REFRESH_HINT, MAX_REFRESH_HINT, MIN_REFRESH_HINT, Profile
from policy.addresses import Network
from watchword.cli import options
from watchword.issuer.main import IssuerSettings, run_issuer
from watchword.issuer.recording.settings import RecordSettings
from watchword.sources.installation import Installation

PROFILES = click.Choice([profile.value for profile in Profile])
_RECORD_DEFAULTS = RecordSettings()


def refresh_hint(text: str) -> timedelta:
    """Parse a duration, which must be one that a partner would follow."""
    hint = options.duration(text)
    if not MIN_REFRESH_HINT <= hint.total_seconds() <= MAX_REFRESH_HINT:
        raise ValueError("write a time from 1s to 1h")
    return hint


def record_interval(text: str) -> timedelta:
    interval = options.duration(text)
    if not timedelta(seconds=1) <= interval <= timedelta(minutes=10):
        raise ValueError("write a time from 1s to 10m")
    return interval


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
@click.option(
    "--flow-record/--no-flow-record",
    default=True,
    show_default=True,
    help="Build the lasting flow record from the agents' reports. If not, the records that exist still expire.",
)
@click.option(
    "--flow-retention-days",
    type=click.IntRange(1, 3650),
    default=_RECORD_DEFAULTS.retention_days,
    show_default=True,
    help="Forget a flow once it has not been seen for this many days.",
)
@click.option(
    "--flow-record-mebibytes",
    type=click.IntRange(1, 1024),
    default=_RECORD_DEFAULTS.max_mebibytes,
    show_default=True,
    help="The room for all flow records together. One namespace may use a quarter of it.",
)
@click.option(
    "--flow-record-interval",
    type=record_interval,
    metavar="DURATION",
    default=f"{_RECORD_DEFAULTS.interval.seconds}s",
    show_default=True,
    help="Add the agents' reports to the records at most this often.",
)
@click.option(
    "--denial-events/--no-denial-events",
    default=True,
    show_default=True,
    help="Write a Kubernetes Event for each denial in the flow record.",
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
    flow_record: bool = True,
    flow_retention_days: int = _RECORD_DEFAULTS.retention_days,
    flow_record_mebibytes: int = _RECORD_DEFAULTS.max_mebibytes,
    flow_record_interval: timedelta = _RECORD_DEFAULTS.interval,
    denial_events: bool = True,
) -> None:
    """Run the cluster's certificate authority.

    The issuer signs the agents' certificate requests, writes the status of policies and TrustDomains, polls
    partners' bundle endpoints, and keeps the flow record. The Helm chart runs two replicas, which elect a leader
    through a Lease.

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
            RecordSettings(
                flow_record, denial_events, flow_retention_days, flow_record_mebibytes, flow_record_interval
            ),
        )
    )
