"""The proxy, which carries TCP between enrolled pods over mutual TLS, and decides each connection.

Start with outbound.py and inbound.py, which follow one connection from its held SYN. authorizer.py and guards.py say
how it is decided, and cut. pod_proxy.py puts those together for one pod, and node.py for one node.

    capture/    the rules in a pod that hold its SYNs, and the proxy's sockets there
    tunnels/    the handshake between two enrolled pods, and `watchword/1` tunnels
    hbone/      the handshake with federated trust domains, and HBONE in Python
    links/      the agent's side of the relay process, which carries `watchword/2` tunnels and HBONE links
    relay/      moving the bytes of open connections: that process, and the relays inside this one
    unproxied/  cutting and logging the connections that no proxy carries
    pod_tables/ enforcing policy inside a pod, where its packets may avoid the node table
    dns/        learning the addresses that pods look up, for rules with DNS names

Some public arguments and attributes keep the names that they were released with. `view` is a `NodeContext`, `judge` an
`Authorizer`, `ruling` a `LoggedDecision`, `watch` a `ConnectionGuard`, `workload` a `PodProxy`, `commons` the
`NodeBudget`, `shares` a pod's `PodBudget`s, `joints` its plaintext connections, and `estate` its hand-over state.
"""

from kernel import compat  # noqa: F401  (keeps the import paths and names of earlier releases working)
