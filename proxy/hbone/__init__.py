"""HBONE, which enrolled pods speak with federated networks: HTTP/2 CONNECT over mTLS, as Istio's ztunnel does.

A link is one such TLS connection, and each of its streams carries one application's connection. client.py and server.py
dial and accept links. The relay process usually carries them from there: see proxy/links/hbone.py.

With the Python relay they stay here, on `h2`: links.py keeps one pod's links, and link.py runs one of them. That is
also the reference for the relay process's HTTP/2.
"""
