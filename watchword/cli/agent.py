"""`watchword agent`."""

from datetime import timedelta
from ipaddress import ip_network
from pathlib import Path

import click

from policy.addresses import Network
from watchword.agent.main import Settings, run_agent
from watchword.cli import options


@click.command()
@click.option("--node", type=options.name, required=True, help="The name of the node that this agent is on.")
@options.files()
@options.namespace
@click.option(
    "--ca",
    type=click.Path(path_type=Path),
    required=True,
    help="A PEM file with the root certificate of the trust domain, and its key.",
)
@options.certificate_lifetime
@click.option(
    "--pod-network",
    "pod_networks",
    type=ip_network,
    metavar="CIDR",
    multiple=True,
    help="Where pods live, if the Nodes' podCIDRs do not say. May be repeated.",
)
@click.option(
    "--run-dir",
    type=click.Path(path_type=Path),
    default="/run/watchword",
    show_default=True,
    help="For the agent's socket, and its list of the node's pods.",
)
def agent(
    node: str,
    files: tuple[str, ...],
    namespace: str,
    ca: Path,
    certificate_lifetime: timedelta,
    pod_networks: tuple[Network, ...],
    run_dir: Path,
) -> None:
    """Enforce policy and run the proxy on this node.

    It programs nftables in the network namespace that it is started in, and leaves its rules in force when it ends.
    SIGHUP reads the manifests again. To try it out, use `watchword lab`, which runs one agent for each node.

    \b
    Example:
      watchword agent --node node-a -f /etc/watchword/manifests --ca /etc/watchword/ca.pem
    """
    if "-" in files:
        raise click.UsageError("The agent reads its manifests more than once, so they cannot come from standard input.")
    run_agent(Settings(node, files, namespace, ca, certificate_lifetime, pod_networks, run_dir))
