"""Taking hold of a pod's TCP connections, inside its own network namespace."""
