"""The node table: the decision order, compiled for the kernel."""
