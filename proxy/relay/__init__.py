"""A relay moves a connection's bytes, once policy has allowed it and the tunnel's peer is verified.

Most connections are carried by the relay process, `watchword-relay`, which is built from crate/ and driven by
proxy/links/. The modules here carry `watchword/1` tunnels inside the agent, so those end with it. `interface` defines
such a relay, and there are two: `native` (an extension module from the same crate) is the fast one, and `python` is the
reference and the fallback. No relay knows anything of policy.
"""
