"""Istio's ztunnel as a contender, from a binary that the user supplies.

It runs as in an ambient mesh: one process on each node, with its listeners inside each pod's network namespace. The
benchmark stands in for the rest of Istio.

| in Istio | here |
|---|---|
| istio-cni's rules, which redirect a pod's TCP to ztunnel | capture.nft |
| istio-cni, which hands ztunnel each pod's namespace | zds.py |
| istiod's list of workloads, Services and policies | workloads.py, which writes it to a file |
| istiod's certificate authority | ca.py |
"""
