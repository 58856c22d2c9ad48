"""The hand-over: passing a node from a running agent to a new one, with no connection lost.

The new agent (receiver.py) syncs with the cluster, and then connects to a Unix socket of the old one (sender.py).
Sockets cross as descriptors, and each `watchword/1` tunnel's TLS state with them, so neither application notices.

    new -> old   Hello      what the new agent can take over. The old one may answer with a Refusal
    old -> new   Offer      keys and certificates. The old agent has stopped writing rules, but still moves bytes
    new -> old   Ready      the new agent has read the list of pods. The old one now pauses its own connections
    old -> new   Transfer   each pod's listeners, held SYNs and connections, and the node lock
    new -> old   Received
    old -> new   Commit     the old agent closes its copies. The new one decides each connection again, and resumes it

The links in the relay process are no part of `Transfer`, and go on moving bytes. After `Commit` the new agent's relay
pulls them from the old one's, as proxy/links/service.py describes.

Everything slow comes before `Ready`, so that the pause is short. The rules in the kernel stay in force throughout.

**At most one process may write with a tunnel's keys,** since two would use the same nonce twice. So:

- The old agent stops a tunnel before it sends the state, and resumes it only if it knows that `Commit` was not sent.
  After any failure until then, it is in charge as before, and the new agent tries again later.
- The new agent uses none of that state until it has read `Commit`.
- If the process that owns the tunnels dies, their sockets close, which resets the connections.

A tunnel or link that the new agent cannot take stays with the old one, until its connections end or the drain times
out. After a rollback the "new" agent is the older version: nested.py and the defaults of `Hello` allow for that.
"""
