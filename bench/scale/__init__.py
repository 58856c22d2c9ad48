"""Policy at scale: one real agent with 110 local pods, under 1,000 policies, in clusters of 10,000 and 100,000 pods.

The agent is the `watchword agent` process, with real nftables and a network namespace for each local pod, all cut off
from the machine's network. It follows the cluster through its Kubernetes source, over HTTPS. The API server and the
issuer are played by a feeder on loopback, so a real server's own delays are in none of the figures. The other nodes and
their pods exist only as objects. It needs root, since `nft -f` cannot send so large a table from a user namespace.

`population`, `manifests` and `policies` say what is in the cluster, and `trials` how each figure is taken.
"""

from bench.scale.report import table
from bench.scale.targets import measure

__all__ = ["measure", "table"]
