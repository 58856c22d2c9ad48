"""Moving connections: capture, held SYNs, tunnels and the relay."""
