"""The SPIFFE bundle endpoint, from which partners fetch this cluster's roots. It has no access to the CA's key."""
