"""The names by which the agent, the issuer and the chart find each other's objects."""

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
