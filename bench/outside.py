"""A lab's outside host that answers at every address of a network, so that a name can always get a new one."""

import socket
import subprocess
from ipaddress import IPv4Network, IPv6Network

from watchword.lab.client import Lab
from watchword.lab.network import ip_program

HOSTS = {4: "203.0.113.80", 6: "2001:db8:80::1"}  # the lab's targets, by IP version
NETWORK, NETWORK_6 = IPv4Network("198.18.0.0/15"), IPv6Network("2001:db8:81::/64")


def route_to_host(lab: Lab, network: IPv4Network | IPv6Network = NETWORK) -> None:
    host, ip = HOSTS[network.version], ip_program()
    lab.open_socket(host, socket.AF_INET, socket.SOCK_DGRAM).close()  # the lab makes a host at its first use
    on_fabric = ["nsenter", f"--net={lab.describe().link_end.fabric}"]
    for command in (
        [ip, "route", "add", "local", str(network), "dev", "lo"],
        [*on_fabric, ip, "route", "add", str(network), "via", host],
    ):
        subprocess.run(command, preexec_fn=lambda: lab.enter(host), check=True)
