"""Who a workload is: SPIFFE IDs, certificates, the CA, renewal and TLS."""
