"""`watchword agent`."""

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from policy.addresses import Address, Network
from policy.objects import Ref
from policy.resolvers import DnsSettings
from proxy.fairness import Quotas
from proxy.limits import KEEPALIVE_IDLE, PEER_TIMEOUT
from proxy.pod_tables.node import PodTableMode
from watchword.agent.main import run_agent
from watchword.agent.protocol import SOCKET_NAME
from watchword.agent.recording.schedule import INTERVAL as REPORT_INTERVAL
from watchword.agent.settings import AgentSettings, FromFiles, FromKubernetes
from watchword.cli import options
from watchword.cni.installer import CniInstaller
from watchword.observability.json_log import LINES_PER_SECOND

_MIN_PEER_TIMEOUT = timedelta(seconds=5)  # the relay looks at the time only twice a second
_MAX_REPORT_INTERVAL = timedelta(minutes=10)  # open connections are then still reported twice a day
_DNS = DnsSettings()


def _number(
    flag: str, default: int, help_text: str, minimum: int = 1, maximum: int | None = None
) -> Callable[[Any], Any]:
    kind = click.IntRange(minimum, maximum)
    return click.option(flag, type=kind, metavar="N", default=default, show_default=True, help=help_text)


@click.command()
@click.option("--node", type=options.name, required=True, help="The name of the node that this agent is on.")
@options.kubeconfig
@options.system_namespace
@options.trust_domain
@options.files(required=False)
@options.namespace
@click.option(
    "--ca",
    type=click.Path(path_type=Path),
    help="A PEM file with the root certificate and its key, to sign with. Required with -f.",
)
@options.certificate_lifetime
@options.networks(
    "--pod-network",
    "A CIDR that holds pod addresses, if the Nodes' podCIDRs do not cover them. Repeat it for each one.",
)
@options.networks(
    "--service-network", "A CIDR that holds Service addresses, if no ServiceCIDR covers them. Repeat it for each one."
)
@options.networks(
    "--node-network",
    "A CIDR in which any node may claim addresses of its own, such as its tunnel's, besides its podCIDRs. Repeat it for"
    " each one.",
)
@options.node_table
@options.pod_tables
@options.node_traffic
@options.unenrolled_runtime_classes
@options.shared_trust_domain
@options.dns
@options.relay
@click.option(
    "--relay-name",
    type=options.name,
    help="Use the relay that `watchword relay` runs under this name. By default the agent starts one of its own.",
)
@click.option(
    "--take-over", is_flag=True, help="If an agent already runs on this node, replace it and take over its connections."
)
@_number(
    "--max-held-syns",
    Quotas().held_syns,
    "The most connection attempts that may wait for an answer, for each pod and direction.",
)
@_number("--max-handshakes", Quotas().handshakes, "The most TLS handshakes at once, for each pod and direction.")
@_number(
    "--max-connections",
    Quotas().connections,
    "The most proxied connections and idle tunnels, for each pod and direction.",
)
@_number("--keepalive-seconds", KEEPALIVE_IDLE, "The time between TCP keepalives on an idle tunnel.", maximum=32767)
@click.option(
    "--peer-timeout",
    type=options.duration,
    metavar="DURATION",
    default=f"{PEER_TIMEOUT:g}s",
    show_default=True,
    help="Reset the connections with a peer that has gone dark within this long.",
)
@_number(
    "--log-rate",
    LINES_PER_SECOND,
    "The most log lines a second, for each event, source and verdict. 0 means no limit.",
    minimum=0,
)
@click.option(
    "--flow-record/--no-flow-record",
    default=True,
    show_default=True,
    help="Count this node's flows for the flow record. With -f, the reports go to a file in --run-dir.",
)
@click.option(
    "--flow-report-interval",
    type=options.duration,
    metavar="DURATION",
    default=f"{REPORT_INTERVAL.total_seconds():g}s",
    show_default=True,
    help="The least time between two reports of this node's flows. With no new flow, it is 15 to 30 times as long.",
)
@click.option(
    "--drain-timeout",
    type=options.duration,
    metavar="DURATION",
    default="30s",
    show_default=True,
    help="How long open connections get to finish when the agent stops and cannot hand them over.",
)
@click.option(
    "--metrics-address",
    type=options.socket_address,
    metavar="IP:PORT",
    help="Serve Prometheus metrics at this address. Callers need a bearer token, except with -f. Off by default.",
)
@options.run_directory
@options.directory(
    "--netns-dir", "Where to find the network namespaces of pods that are already running, such as /var/run/netns."
)
@options.directory("--cni-bin-dir", "Install Watchword's CNI plugin in this directory. By default it is not installed.")
@options.directory(
    "--cni-conf-dir", "Add the plugin to the CNI configuration in this directory. Required with --cni-bin-dir."
)
@click.option(
    "--cni-plugin",
    type=click.Path(path_type=Path),
    default=options.PLUGIN,
    show_default=True,
    help="The CNI plugin's binary, which is copied to --cni-bin-dir.",
)
@options.health_directory
def agent(
    node: str,
    kubeconfig: str | None,
    system_namespace: str,
    trust_domain: str,
    files: tuple[str, ...],
    namespace: str,
    ca: Path | None,
    certificate_lifetime: timedelta,
    pod_networks: tuple[Network, ...],
    service_networks: tuple[Network, ...],
    node_table: str,
    pod_tables: str,
    node_traffic: str,
    unenrolled_runtime_classes: tuple[str, ...],
    relay: str,
    take_over: bool,
    max_held_syns: int,
    max_handshakes: int,
    max_connections: int,
    keepalive_seconds: int,
    log_rate: int,
    drain_timeout: timedelta,
    metrics_address: tuple[Address, int] | None,
    run_dir: Path,
    netns_dir: Path | None,
    cni_bin_dir: Path | None,
    cni_conf_dir: Path | None,
    cni_plugin: Path,
    health_dir: Path | None,
    node_networks: tuple[Network, ...] = (),
    relay_name: str | None = None,
    peer_timeout: timedelta = timedelta(seconds=PEER_TIMEOUT),
    shared_trust_domain: bool = False,
    dns_services: tuple[Ref, ...] = (),
    dns_resolvers: tuple[Address, ...] = (),
    dns_ttl_floor: timedelta = _DNS.ttl_floor,
    dns_grace: timedelta = _DNS.grace,
    flow_record: bool = True,
    flow_report_interval: timedelta = REPORT_INTERVAL,
) -> None:
    """Enforce policy and run the proxy on this node.

    The Helm chart and `watchword lab` run an agent on every node, so you seldom start one yourself. It watches the API
    server, and gets certificates from the issuer. With -f and --ca it needs no cluster: it reads manifests from files,
    rereads them on SIGHUP, and signs certificates itself.

    The agent programs nftables in the network namespace that it is started in. Its rules stay in force after it exits.

    \b
    Example:
      watchword agent --node node-a -f /etc/watchword/manifests --ca /etc/watchword/ca.pem
    """
    if "-" in files:
        raise click.UsageError("The agent reads its manifests more than once, so they cannot come from standard input.")
    if bool(files) != bool(ca):
        raise click.UsageError("Give both -f and --ca to run from files, or neither to run in a cluster.")
    if bool(cni_bin_dir) != bool(cni_conf_dir):
        raise click.UsageError("Give both --cni-bin-dir and --cni-conf-dir to install the CNI plugin, or neither.")
    if peer_timeout < _MIN_PEER_TIMEOUT:
        raise click.BadParameter("It must be at least 5s.", param_hint="--peer-timeout")
    if not timedelta(0) < flow_report_interval <= _MAX_REPORT_INTERVAL:
        raise click.BadParameter("It must be from 1s to 10m.", param_hint="--flow-report-interval")
    socket = run_dir / SOCKET_NAME
    trusted = (dns_services, dns_resolvers) if dns_services or dns_resolvers else (_DNS.services, _DNS.resolvers)
    run_agent(
        AgentSettings(
            node=node,
            origin=FromFiles(files, namespace, ca, certificate_lifetime)
            if ca
            else FromKubernetes(kubeconfig, system_namespace, trust_domain),
            pod_networks=pod_networks,
            service_networks=service_networks,
            node_networks=node_networks,
            observing=node_table == "observe",
            pod_tables=PodTableMode(pod_tables),
            kubelet_only=node_traffic == "kubelet",
            unenrolled_runtime_classes=unenrolled_runtime_classes,
            relay=relay,
            relay_name=relay_name,
            peer_timeout=peer_timeout,
            shared_trust_domain=shared_trust_domain or bool(files),
            dns=DnsSettings(*trusted, dns_ttl_floor, dns_grace),
            take_over=take_over,
            quotas=Quotas(max_held_syns, max_handshakes, max_connections),
            keepalive=keepalive_seconds,
            log_rate=log_rate,
            flow_report_interval=flow_report_interval if flow_record else None,
            metrics_address=metrics_address,
            drain_timeout=drain_timeout,
            run_directory=run_dir,
            netns_directory=netns_dir,
            health_directory=health_dir,
            installer=CniInstaller(cni_bin_dir, cni_conf_dir, cni_plugin, socket)
            if cni_bin_dir and cni_conf_dir
            else None,
        )
    )
