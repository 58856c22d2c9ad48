"""The agent: one process on each node, which keeps the node table and the proxy in step with the cluster."""
