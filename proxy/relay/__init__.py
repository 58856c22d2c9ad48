"""Carrying frames and bytes over a tunnel whose peer is verified. A relay knows nothing of policy."""
