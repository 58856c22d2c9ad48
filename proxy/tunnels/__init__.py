"""Tunnels: the mutual TLS connections that carry TCP between two enrolled pods.

accept.py and handshake.py set up every tunnel, and the handshake chooses its protocol. A `watchword/2` tunnel then goes
to the relay process (proxy/links/). The other modules are for `watchword/1`, which carries one connection at a time,
and is spoken with agents of 0.1.0 and by the Python relay.
"""
