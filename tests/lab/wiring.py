"""Rewiring a lab's pods and nodes as other people's software does."""

import fcntl
import json
import os
import socket
from contextlib import closing, contextmanager

from kernel import nftables
from kernel.conntrack import Conntrack
from kernel.netns import NetworkNamespace
from tests.lab.site import PATIENCE
from watchword.agent.protocol import Call, Examine
from watchword.lab.network import run_ip

SIOCGSKNS = 0x894C  # gives the network namespace of a socket


def condition(site, node):
    return Call(site.agent_directory(node), Examine()).wait().condition


def namespace_of(site, target):
    with site.socket(target) as sock:
        descriptor = fcntl.ioctl(sock, SIOCGSKNS)
    with os.fdopen(descriptor):
        return site.resources.enter_context(closing(NetworkNamespace(f"/proc/self/fd/{descriptor}")))


def new_namespace(site):
    return site.resources.enter_context(closing(NetworkNamespace.create()))


def nft(namespace, script):
    with namespace.entered():
        nftables.run(script)


def socket_in(site, namespace, family=socket.AF_INET):
    sock = site.resources.enter_context(namespace.socket(family, socket.SOCK_STREAM))
    sock.settimeout(PATIENCE)
    return sock


def device_towards(namespace, address):
    [route] = json.loads(run_ip(namespace, [f"route get {address}"], "-json"))
    return route["dev"], route.get("gateway", str(address))


@contextmanager
def redirected(site, node, *pairs, version=4):
    """Like a CNI with a BPF datapath: packets between each pair go from link to link, past the node's IP hooks."""
    namespace, header = namespace_of(site, node), "ip" if version == 4 else "ip6"
    script = ["add table netdev datapath"]
    for number, pair in enumerate(pairs):
        source, destination = (site.address(each, version) for each in pair)
        (inward, _), (outward, next_hop) = device_towards(namespace, source), device_towards(namespace, destination)
        script += [
            f'add chain netdev datapath c{number} {{ type filter hook ingress device "{inward}" priority 0; }}',
            f"add rule netdev datapath c{number} {header} saddr {source} {header} daddr {destination}"
            f' fwd {header} to {next_hop} device "{outward}"',
        ]
    nft(namespace, "\n".join(script))
    yield
    nft(namespace, "delete table netdev datapath")


def guest_of(site, pod):
    """A network stack with the pod's addresses, as a sandboxed runtime's guest has. It gets no frames yet."""
    own, guest = namespace_of(site, pod), new_namespace(site)
    [link] = json.loads(run_ip(own, ["link show eth0"], "-json"))
    run_ip(own, [f"link add tap0 up type veth peer name eth0 address {link['address']} netns {guest.path}"])
    gateway = "route add default via 169.254.1.1 dev eth0 onlink"
    run_ip(guest, ["link set eth0 up", f"address add {site.address(pod, 4)} dev eth0", gateway])
    return guest


@contextmanager
def frames_given_to_guest(site, pod):
    """As Kata does: traffic control hands every frame from the pod's interface to the guest, and back."""
    script = "".join(
        f"qdisc add dev {one} ingress\n"
        f"filter add dev {one} parent ffff: protocol all u32 match u8 0 0 action mirred egress redirect dev {other}\n"
        for one, other in (("eth0", "tap0"), ("tap0", "eth0"))
    )
    site.run(pod, "tc", "-batch", "-", stdin=script)
    yield
    site.run(pod, "tc", "-batch", "-", stdin="qdisc delete dev eth0 ingress\nqdisc delete dev tap0 ingress\n")


def forget_flows(site, target):
    """As conntrack does 10 s after a reset, which a client can ignore."""
    with namespace_of(site, target).entered(), closing(Conntrack()) as conntrack:
        for entry in list(conntrack.entries()):
            conntrack.delete(entry)
