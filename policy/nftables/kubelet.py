"""The table that tells the kubelet's connections from the rest of a node's, by the cgroups of their sockets.

It labels the rest, and the node table judges only what is labelled. So without it, every probe passes.
"""

from typing import NamedTuple

KUBELET_TABLE = "inet watchword_kubelet"
NOT_KUBELET_LABEL = 118  # of conntrack
# A restarted kubelet may be in a new cgroup. With no agent to see that, only pods' connections stay labelled.
TRUSTED_SECONDS = 15


class Cgroup(NamedTuple):
    depth: int
    descriptor: int  # of its directory

    def match(self) -> str:
        # nftables takes only a path, and looks for it below /sys/fs/cgroup.
        return f'socket cgroupv2 level {self.depth} "../../../proc/self/fd/{self.descriptor}"'


def script(kubelet: Cgroup | None, pods: Cgroup | None) -> str:
    """Run it in the cgroup namespace in which the depths were counted, and again within TRUSTED_SECONDS."""
    label = f"ct label set {NOT_KUBELET_LABEL}"
    rules = [
        "ct state established,related accept",
        *([f"{pods.match()} {label} accept"] if pods else []),
        *([f"{kubelet.match()} accept", f"meta nfproto @trusted {label}"] if kubelet else []),
    ]
    return "\n".join(
        [
            f"add table {KUBELET_TABLE}",
            f"add set {KUBELET_TABLE} trusted {{ type nf_proto; timeout {TRUSTED_SECONDS}s; }}",
            f"flush set {KUBELET_TABLE} trusted",
            f"add element {KUBELET_TABLE} trusted {{ ipv4, ipv6 }}",
            f"add chain {KUBELET_TABLE} from_node {{ type filter hook output priority -3; }}",
            f"flush chain {KUBELET_TABLE} from_node",
            *(f"add rule {KUBELET_TABLE} from_node {rule}" for rule in rules),
        ]
    )


REMOVAL = f"add table {KUBELET_TABLE}\ndelete table {KUBELET_TABLE}"
