"""`watchword lab`."""

import os
import shutil
import signal
import sys
from datetime import timedelta
from typing import Any

import click

from policy.addresses import Network
from policy.cluster import Cluster
from policy.objects import Node, Pod, Service
from watchword.analysis.placement import manifest_of, with_namespace
from watchword.cli import options
from watchword.cli.output import print_findings, print_json, print_table
from watchword.errors import printable
from watchword.lab.client import DnsNames, Lab
from watchword.lab.protocol import Datapath, LabOptions
from watchword.sources.files import Manifests, objects_of
from watchword.sources.installation import Installation

_DEFAULT_NAME = "default"


def _chosen_lab(context: click.Context, _: click.Parameter, name: str | None) -> Lab:
    return Lab(name or context.obj or _DEFAULT_NAME)


_lab = click.option(
    "--name",
    "chosen",
    metavar="NAME",
    callback=_chosen_lab,
    help="The lab's name, so that several can be up at once. The default is `default`.",
)


def _name_and_target(text: str) -> tuple[str, str]:
    name, _, target = text.partition("=")
    if not (name and target):
        raise ValueError("write NAME=ADDRESS, such as api.example.com=203.0.113.10")
    return name, target


_dns = click.option(
    "--dns",
    is_flag=True,
    help="Give the lab DNS, at the Service kube-system/kube-dns, so that pods can look up Services.",
)
_dns_name = click.option(
    "--dns-name",
    "dns_names",
    type=_name_and_target,
    metavar="NAME=ADDRESS",
    multiple=True,
    help="A name outside the cluster, for the lab's DNS. Repeat it for each name and address. NAME may start with `*.`,"
    " and ADDRESS may be another name, for a CNAME. It implies --dns.",
)


@click.group()
@click.option(
    "--name", metavar="NAME", help="The lab's name, which may also follow the subcommand. The default is `default`."
)
@click.pass_context
def lab(context: click.Context, name: str | None) -> None:
    """Try out policies in a simulated cluster on this machine.

    A lab turns the nodes and pods of your manifests into network namespaces, and runs a real agent on each node. It has
    no link to the machine's network, and changes nothing in it. It needs root, or user namespaces.

    \b
    Examples:
      watchword lab up -f examples/shop
      watchword lab exec shop/api -- python3 -m http.server 8080 &
      watchword lab exec shop/web -- curl http://10.244.2.10:8080/
      watchword lab logs node-b
      watchword lab restart node-b
      watchword lab down
    """
    context.obj = name


@lab.command()
@_lab
@options.files()
@options.namespace
@options.trust_domain
@options.certificate_lifetime
@options.datapath
@click.option("--bridge", is_flag=True, help="The same as --datapath bridge.")
@options.networks(
    "--pod-network",
    "The CIDR from which nodes without a podCIDR get one. The default is 10.244.0.0/14, or fd00:10:244::/48 for"
    " IPv6. Give it at most once for each IP family.",
)
@options.node_table
@_dns
@_dns_name
@options.output
def up(
    chosen: Lab,
    files: tuple[str, ...],
    namespace: str,
    trust_domain: str,
    certificate_lifetime: timedelta,
    bridge: bool,
    pod_networks: tuple[Network, ...],
    node_table: str,
    output: str,
    datapath: str | None = None,
    dns: bool = False,
    dns_names: tuple[tuple[str, str], ...] = (),
) -> None:
    """Start a lab from manifests.

    Pods, nodes and addresses that the manifests lack are made up, and then listed. Pods run nothing until you use
    `watchword lab exec`.

    \b
    Examples:
      watchword lab up -f examples/shop
      watchword lab up -f examples/dns-names --dns-name api.example.com=203.0.113.10
    """
    seconds = int(certificate_lifetime.total_seconds())
    if len({network.version for network in pod_networks}) < len(pod_networks):
        raise click.UsageError("--pod-network takes one network for each IP family")
    if bridge and datapath not in (None, Datapath.BRIDGE):
        raise click.UsageError(f"--bridge contradicts --datapath {datapath}")
    observing, networks = node_table == "observe", tuple(map(str, pod_networks))
    documents = _read(files, namespace, trust_domain)
    layout = Datapath(datapath or Datapath.ROUTED)
    settings = LabOptions(trust_domain, seconds, bridge, observing, pod_networks=networks, datapath=layout)
    chosen.up(settings, documents, _declared(dns, dns_names))
    _show(chosen, output)


@lab.command()
@_lab
@options.files()
@options.namespace
@_dns
@_dns_name
@options.output
def apply(
    chosen: Lab,
    files: tuple[str, ...],
    namespace: str,
    output: str,
    dns: bool = False,
    dns_names: tuple[tuple[str, str], ...] = (),
) -> None:
    """Replace all of a lab's manifests.

    Objects that the new manifests leave out are deleted. The command returns once the new state is enforced. If a
    manifest has an error, nothing changes.

    The lab keeps its DNS names, unless you give --dns or --dns-name. Those replace them all.

    \b
    Example:
      watchword lab apply -f examples/shop/workloads.yaml
    """
    chosen.apply(_read(files, namespace, chosen.describe().trust_domain), _declared(dns, dns_names))
    _show(chosen, output)


@lab.command()
@click.argument("first")
@click.argument("second")
def link(first: str, second: str) -> None:
    """Connect two labs, given by name.

    Their pods and outside hosts can reach each other until either lab goes down, so those must have no address in
    common. Their nodes and Services stay out of each other's reach.

    \b
    Example:
      watchword lab up --name east -f examples/shop
      watchword lab up --name west -f examples/port-ranges --pod-network 10.248.0.0/16
      watchword lab link east west
    """
    Lab(first).link(Lab(second))
    click.echo(f"labs {first} and {second} are linked")


@lab.command("exec")
@_lab
@click.argument("target")
@click.argument("command", nargs=-1, required=True)
def execute(chosen: Lab, target: str, command: tuple[str, ...]) -> None:
    """Run a command in a lab's pod, node or outside host.

    TARGET is NAMESPACE/POD, a workload such as NAMESPACE/deploy/NAME, a node's name, an IP address, or a name from
    --dns-name. For an address outside the cluster, a host is made on demand.

    COMMAND is one of this machine's programs, and sees this machine's files. Write -- before it. Its input, output and
    exit status are passed through.

    \b
    Example:
      watchword lab exec shop/web -- curl http://10.244.2.10:8080/
    """
    chosen.enter(target)
    # Python ignores these signals, and the command would inherit that.
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        click.echo(printable(f"error: cannot run {command[0]!r}: {getattr(error, 'strerror', error)}"), err=True)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # as a shell does


@lab.command()
@_lab
@click.argument("node")
def logs(chosen: Lab, node: str) -> None:
    """Print the log of a node's agent, as lines of JSON.

    \b
    Example:
      watchword lab logs node-a | watchword flows -f -
    """
    with chosen.log_path(node).open("rb") as log:
        shutil.copyfileobj(log, sys.stdout.buffer)


@lab.command()
@_lab
@click.argument("node")
@click.option("--kill", is_flag=True, help="Kill the old agent first, to imitate a crash. Its relay goes on.")
def restart(chosen: Lab, node: str, kill: bool) -> None:
    """Replace a node's agent, as an upgrade would.

    The new agent takes over the open connections.

    \b
    Example:
      watchword lab restart node-b
    """
    chosen.restart_agent(node, kill=kill)
    click.echo(f"the agent of {node} has been {'killed and started again' if kill else 'replaced'}")


@lab.command()
@_lab
def down(chosen: Lab) -> None:
    """Stop a lab, and every process that runs in it.

    \b
    Example:
      watchword lab down --name east
    """
    click.echo(f"lab {chosen.name} {'is down' if chosen.down() else 'was not up'}")


def _declared(dns: bool, pairs: tuple[tuple[str, str], ...]) -> DnsNames | None:
    """What each name leads to. None if neither --dns nor --dns-name was given."""
    names: dict[str, list[str]] = {}
    for name, target in pairs:
        names.setdefault(name, []).append(target)
    return names if dns or names else None


def _read(files: tuple[str, ...], namespace: str, trust_domain: str) -> list[dict[str, Any]]:
    """Read and check manifests, and write each one's namespace into its document."""
    manifests = Manifests(files, namespace, Installation(trust_domain))
    documents = [with_namespace(manifest).document for manifest in manifests.whole_state()]
    print_findings(manifests.warnings)
    return documents


def _show(chosen: Lab, output: str) -> None:
    """List the lab's nodes, pods and Services, with the addresses that it gave them."""
    cluster = Cluster(objects_of(map(manifest_of, chosen.describe().documents)))
    nodes = [{"name": node.ref.name, "addresses": list(map(str, node.addresses))} for node in cluster.every(Node)]
    pods = [
        {
            "name": str(pod.ref),
            "addresses": list(map(str, pod.addresses)),
            "node": pod.node,
            "serviceAccount": pod.service_account,
            "mesh": cluster.endpoint(pod.addresses[0]).mesh.name.lower(),
        }
        for pod in cluster.every(Pod)
        if not pod.finished
    ]
    services: list[dict[str, Any]] = [
        {
            "name": str(service.ref),
            "addresses": list(map(str, service.addresses)),
            "ports": [{"port": port.number, "nodePort": port.node_port} for port in service.ports],
        }
        for service in cluster.every(Service)
    ]
    if output == "json":
        print_json({"name": chosen.name, "nodes": nodes, "pods": pods, "services": services})
        return
    rows = (
        (
            target["name"],
            " ".join(target["addresses"]),
            target.get("node"),
            target.get("serviceAccount"),
            target.get("mesh"),
        )
        for target in (*nodes, *pods)
    )
    print_table(("TARGET", "ADDRESSES", "NODE", "SERVICE ACCOUNT", "MESH"), rows)
    if services:
        click.echo()
        ports = (
            [f"{port.number}:{port.node_port}" if port.node_port else str(port.number) for port in service.ports]
            for service in cluster.every(Service)
        )
        listed = (
            (service["name"], " ".join(service["addresses"]) or None, " ".join(service_ports))
            for service, service_ports in zip(services, ports, strict=True)
        )
        print_table(("SERVICE", "ADDRESSES", "PORTS"), listed)
