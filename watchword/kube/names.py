"""The names by which the agent, the issuer and the chart find each other's objects."""

import hashlib
import re

SIGNER = "watchword.dev/workload"  # the signerName of the agents' certificate requests
AGENT = "watchword-agent"  # the agent's DaemonSet and its ServiceAccount
AGENT_SELECTOR = "app.kubernetes.io/name=watchword,app.kubernetes.io/component=agent"
ISSUER_SELECTOR = "app.kubernetes.io/name=watchword,app.kubernetes.io/component=issuer"
REPORT_PREFIX = "watchword-agent-"  # followed by a node's name, this names the Lease that holds its agent's report
METRICS_AUDIENCE = "watchword-metrics"  # of a scraper's token, so that the token is useless at the API server
ISSUER_LEASE = "watchword-issuer"
CA_SECRET = "watchword-ca"
ROTATION_SECRET = "watchword-ca-rotation"
CA_STATUS = "watchword-ca-status"
TRUST_BUNDLE = "watchword-trust-bundle"
QUARANTINE_PREFIX = "quarantine."  # of the ClusterIdentityPolicies that `watchword quarantine` writes
PODS_LABELLED = "PodsLabelled"  # the ambient TrustDomain's condition on Istio's tunnel label
BUNDLE_FETCHED = "BundleFetched"  # a TrustDomain's condition on the last poll of its bundle endpoint
BUNDLE_SERVER = "watchword-bundle-server"  # the bundle server's Deployment, Service and ServiceAccount
BUNDLE_FETCHES = "watchword-bundle-fetches"  # the ConfigMap in which it records the roots that each partner has fetched
NAMESPACE_REPORT = "watchword"  # the one NamespaceReport of each namespace


def flow_record_name(namespace: str, workload: str, *, for_administrators: bool = False) -> str:
    """The name of a workload's FlowRecord, such as `deploy-web-3f2a9c1d7b64e085`.

    The record for administrators is in Watchword's own namespace, so its name starts with the workload's namespace.
    The hash keeps apart workloads that would read alike, such as `deploy/web` and a pod named `deploy-web`.
    """
    readable = re.sub("[^a-z0-9]+", "-", workload.lower())[:63].strip("-") or "workload"
    digest = hashlib.sha256(f"{namespace}/{workload}".encode()).hexdigest()[:16]
    return f"{namespace}.{readable}-{digest}" if for_administrators else f"{readable}-{digest}"
