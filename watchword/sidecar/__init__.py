"""The proxy for one network namespace, a machine's or a pod's, with no cluster behind it."""
