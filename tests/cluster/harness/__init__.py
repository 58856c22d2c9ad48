"""A real Kubernetes cluster on one machine, each of its hosts in namespaces of its own."""
