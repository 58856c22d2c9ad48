"""The options that several commands share."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any, TypeVar

import click

from identity.spiffe import DEFAULT_TRUST_DOMAIN, check_trust_domain
from policy.addresses import Address
from policy.objects import Ref
from policy.readers.values import is_usable_name
from policy.resolvers import DnsSettings

Command = TypeVar("Command", bound=Callable[..., Any])

PLUGIN = Path("/usr/lib/watchword/watchword-cni")  # where the container image has the CNI plugin

# A path that the shell can complete. click does not check it, since the code that reads it gives a better error.
PATH = click.Path(readable=False)

# A copy of proxy.relay.choice.RELAYS. Importing that module would make every command need Linux.
RELAYS = ("auto", "native", "python")

_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_MAX_DURATION = timedelta(days=3660)
# Certificates keep time in whole seconds, and must be renewed before they expire.
_MIN_LIFETIME, _MAX_LIFETIME = timedelta(seconds=3), timedelta(days=366)


def name(text: str) -> str:
    """Check that the text can be the name of a Kubernetes object."""
    if not is_usable_name(text):
        raise ValueError(f"{text!r} is not a valid name; write lower-case letters, digits, '-' and '.'")
    return text


def duration(text: str) -> timedelta:
    """Parse whole days, hours, minutes and seconds, such as 7d or 1h30m. Zero needs no unit, as in kubectl."""
    if re.fullmatch(r"0|([0-9]{1,9}[dhms])+", text):
        seconds = sum(int(number) * _SECONDS[unit] for number, unit in re.findall(r"([0-9]+)([dhms])", text))
        if seconds <= _MAX_DURATION.total_seconds():
            return timedelta(seconds=seconds)
    raise ValueError("write a time of up to ten years in whole units, such as 0s, 30s, 10m, 1h30m or 7d")


def lifetime(text: str) -> timedelta:
    """Parse a duration, which must be one that a certificate can have."""
    with suppress(ValueError):
        value = duration(text)
        if _MIN_LIFETIME <= value < _MAX_LIFETIME:
            return value
    raise ValueError(f"write a time from {_MIN_LIFETIME.seconds}s to a year, such as 30s, 10m, 24h or 7d")


def _complete_context(command_line: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
    from watchword.kube.contexts import context_names  # imported late, since `kubernetes` is slow to import

    known = context_names(command_line.params.get("kubeconfig"))
    return [context_name for context_name in known if context_name.startswith(incomplete)]


def socket_address(text: str) -> tuple[Address, int]:
    host, _, port = text.rpartition(":")
    with suppress(ValueError):
        if 0 < int(port) < 1 << 16:
            return ip_address(host.removeprefix("[").removesuffix("]")), int(port)
    raise ValueError("write an IP address and a port, such as 127.0.0.1:9755 or [::1]:9755")


def service(text: str) -> Ref:
    service_namespace, has_slash, service_name = text.partition("/")
    if not has_slash:
        raise ValueError("write a Service as NAMESPACE/NAME, such as kube-system/kube-dns")
    return Ref("Service", name(service_namespace), name(service_name))


def dns(command: Command) -> Command:
    """The options that say whose answers a rule with a DNS name follows, and for how long."""
    default = DnsSettings()

    def time(flag: str, value: timedelta, help_text: str) -> Callable[[Command], Command]:
        seconds = f"{value.total_seconds():g}s"
        return click.option(flag, type=duration, metavar="DURATION", default=seconds, show_default=True, help=help_text)

    for option in (
        time("--dns-grace", default.grace, "For how long after its TTL an address may still be dialled."),
        time("--dns-ttl-floor", default.ttl_floor, "A DNS answer with a shorter TTL counts as having this one."),
        click.option(
            "--dns-resolver",
            "dns_resolvers",
            type=ip_address,
            metavar="IP",
            multiple=True,
            help="The address of a trusted resolver, such as a cache on the node. Repeat it for each one.",
        ),
        click.option(
            "--dns-service",
            "dns_services",
            type=service,
            metavar="NAMESPACE/NAME",
            multiple=True,
            help="A Service whose DNS answers are trusted for rules with names. Repeat it for each one. With neither"
            f" this nor --dns-resolver, {default.services[0]} and {default.resolvers[0]} are trusted.",
        ),
    ):
        command = option(command)
    return command


def files(*, required: bool = True) -> Callable[[Command], Command]:
    help_text = "A manifest file, a folder of them, or - for standard input. May be repeated."
    return click.option(
        "-f", "--filename", "files", type=PATH, metavar="PATH", multiple=True, required=required, help=help_text
    )


def glob_pattern(text: str) -> str:
    if not Path(text).parts:
        raise ValueError("write a name or a pattern, such as values.yaml or 'tests/*'")
    return text


def directory(flag: str, help_text: str, default: str | None = None) -> Callable[[Any], Any]:
    kind = click.Path(file_okay=False, path_type=Path)
    return click.option(flag, type=kind, default=default, show_default=True, help=help_text)


def formats(default: str, *others: str, help_text: str | None = None) -> Callable[[Command], Command]:
    kind = click.Choice([default, *others])
    help_text = f"The output format. {help_text}" if help_text else "The output format."
    return click.option("-o", "--output", type=kind, default=default, show_default=True, help=help_text)


def networks(flag: str, help_text: str) -> Callable[[Command], Command]:
    """A repeatable CIDR option. The command's argument is the flag's name in the plural, such as `pod_networks`."""
    plural = f"{flag.removeprefix('--').replace('-', '_')}s"
    return click.option(flag, plural, type=ip_network, metavar="CIDR", multiple=True, help=help_text)


namespace = click.option(
    "-n",
    "--namespace",
    type=name,
    default="default",
    show_default=True,
    help="The namespace of manifests that do not give one.",
)
exclude = click.option(
    "--exclude",
    type=glob_pattern,
    metavar="PATTERN",
    multiple=True,
    help="Do not read the files and folders whose path ends like this, such as values.yaml or 'tests/*.json'. May be"
    " repeated.",
)
output = formats("table", "json")
trust_domain = click.option(
    "--trust-domain",
    type=check_trust_domain,
    metavar="NAME",
    default=DEFAULT_TRUST_DOMAIN,
    show_default=True,
    help="The trust domain in the pods' identities, as in spiffe://NAME/ns/shop/sa/web.",
)
certificate_lifetime = click.option(
    "--certificate-lifetime",
    type=lifetime,
    metavar="DURATION",
    default="24h",
    show_default=True,
    help="How long a workload's certificate lasts. It is renewed about halfway through.",
)
datapath = click.option(
    "--datapath",
    type=click.Choice(["routed", "bridge", "overlay", "redirect"]),
    help="How the lab's nodes move pods' packets: on a routed link to each pod (routed, the default), on a bridge"
    " (bridge), through VXLAN with masquerading (overlay), or past the node's IP hooks as an eBPF CNI does (redirect).",
)
node_table = click.option(
    "--node-table",
    type=click.Choice(["enforce", "observe"]),
    default="enforce",
    show_default=True,
    help="Whether Watchword's nftables rules on the node drop what policy denies (enforce), or log it and let it pass"
    " (observe).",
)
pod_tables = click.option(
    "--pod-tables",
    type=click.Choice(["auto", "on", "off"]),
    default="auto",
    show_default=True,
    help="Which pods also get policy rules in their own network namespace. With auto, those whose traffic is not proven"
    " to pass the rules on the node.",
)
node_traffic = click.option(
    "--node-traffic",
    type=click.Choice(["all", "kubelet"]),
    default="all",
    show_default=True,
    help="Which traffic from a node may reach that node's own pods, whatever policy says.",
)
unenrolled_runtime_classes = click.option(
    "--unenrolled-runtime-class",
    "unenrolled_runtime_classes",
    type=name,
    metavar="NAME",
    multiple=True,
    help="A RuntimeClass, such as Kata's or gVisor's, whose pods are never enrolled. Repeat it for each one.",
)
shared_trust_domain = click.option(
    "--shared-trust-domain",
    is_flag=True,
    help="Accept a TrustDomain that has this cluster's own name, and whose roots can thus vouch for its identities."
    " Manifests from files need no such flag.",
)
relay = click.option(
    "--relay",
    type=click.Choice(RELAYS),
    default="auto",
    show_default=True,
    help="Which implementation carries proxied data. With auto it is the native (Rust) one if that has been built.",
)
kubeconfig = click.option(
    "--kubeconfig",
    type=click.Path(dir_okay=False),
    help="The kubeconfig file. The default is $KUBECONFIG or ~/.kube/config, or in a pod, the pod's ServiceAccount.",
)
context = click.option(
    "--context",
    metavar="NAME",
    shell_complete=_complete_context,
    help="The kubeconfig context to use. The default is the current context.",
)
system_namespace = click.option(
    "--system-namespace",
    type=name,
    default="watchword",
    show_default=True,
    help="The namespace that Watchword is installed in.",
)
run_directory = directory(
    "--run-dir", "Where the agent keeps its socket and its list of the node's pods.", "/run/watchword"
)
health_directory = directory(
    "--health-dir", "Write the files `alive` and `ready` here, for liveness and readiness probes. Off by default."
)
