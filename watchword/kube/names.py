"""The names by which the agent, the issuer and the chart find each other's objects."""

SIGNER = "watchword.dev/workload"
AGENT = "watchword-agent"  # its DaemonSet and its ServiceAccount
AGENT_SELECTOR = "app.kubernetes.io/name=watchword,app.kubernetes.io/component=agent"
ISSUER_SELECTOR = "app.kubernetes.io/name=watchword,app.kubernetes.io/component=issuer"
REPORT_PREFIX = "watchword-agent-"  # with a node's name, its agent's Lease
METRICS_AUDIENCE = "watchword-metrics"  # the API server takes no token that is made out to this
ISSUER_LEASE = "watchword-issuer"
CA_SECRET = "watchword-ca"
ROTATION_SECRET = "watchword-ca-rotation"
CA_STATUS = "watchword-ca-status"
TRUST_BUNDLE = "watchword-trust-bundle"
QUARANTINE_PREFIX = "quarantine."  # of the ClusterIdentityPolicies that `watchword quarantine` writes
