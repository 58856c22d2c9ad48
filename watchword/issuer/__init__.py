"""The issuer: signs the agents' certificate requests, and reports on policies in their status."""
