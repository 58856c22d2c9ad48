"""HBONE, which enrolled pods speak with federated networks: HTTP/2 CONNECT over mTLS, as Istio's ztunnel does.

A link is one such TLS connection, and each of its streams carries one application's connection.
"""
