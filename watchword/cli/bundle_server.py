"""`watchword bundle-server`."""

from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path

import click

from identity.bundle_endpoint import Profile
from policy.addresses import Address
from watchword.bundle_server.main import BundleServerSettings, run_bundle_server
from watchword.cli import options
from watchword.cli.issuer import PROFILES, refresh_hint


@click.command("bundle-server")
@options.kubeconfig
@options.system_namespace
@options.trust_domain
@click.option(
    "--profile",
    type=PROFILES,
    default=Profile.SPIFFE.value,
    show_default=True,
    help="How partners authenticate this server: by an SVID from the issuer, or by the certificate in --tls-dir.",
)
@options.directory("--tls-dir", "For https_web: the folder with tls.crt and tls.key. They are reloaded when changed.")
@click.option("--address", type=ip_address, metavar="IP", help="The address to listen on. By default it is every one.")
@click.option("--port", type=click.IntRange(1, 65535), default=8443, show_default=True, help="The port to listen on.")
@click.option(
    "--refresh-hint",
    "hint",
    type=refresh_hint,
    metavar="DURATION",
    default="5m",
    show_default=True,
    help="How often partners are asked to poll.",
)
@options.health_directory
def bundle_server(
    kubeconfig: str | None,
    system_namespace: str,
    trust_domain: str,
    profile: str,
    tls_dir: Path | None,
    address: Address | None,
    port: int,
    hint: timedelta,
    health_dir: Path | None,
) -> None:
    """Serve the cluster's roots to partners, as a SPIFFE bundle endpoint.

    It needs no access to the CA's key. The Helm chart runs it if the value bundleServer.enabled is true.

    \b
    Example:
      watchword bundle-server --profile https_web --tls-dir /tls
    """
    if (profile == Profile.WEB) != (tls_dir is not None):
        raise click.UsageError("--profile https_web and --tls-dir go together.")
    run_bundle_server(
        BundleServerSettings(kubeconfig, system_namespace, trust_domain, address, port, tls_dir, hint, health_dir)
    )
