"""The names by which the agent, the issuer and the chart find each other's objects."""

SIGNER = "watchword.dev/workload"
AGENT = "watchword-agent"  # its DaemonSet and its ServiceAccount
ISSUER_LEASE = "watchword-issuer"
CA_SECRET = "watchword-ca"
TRUST_BUNDLE = "watchword-trust-bundle"
TRUST_BUNDLE_KEY = "ca.crt"
