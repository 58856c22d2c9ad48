"""The reference relay: plain Python on pyOpenSSL, with a task for each tunnel."""
