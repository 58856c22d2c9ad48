"""Who may talk to whom: the cluster model, the readers of each API, `decide`, and the node table."""
