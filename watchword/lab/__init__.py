"""A cluster in network namespaces, with a real agent on each node and no link to the machine's network."""
