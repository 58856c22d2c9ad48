"""Links: the TLS connections that each carry many of a pod's connections, as HTTP/2 streams.

A link is a `watchword/2` tunnel to another enrolled pod, or an HBONE link with a federated peer. The agent dials it and
does its handshake, and then gives it to the relay process (relay/crate/src/service/), where it outlives the agent.

    link.py        one link's books: its connections, its guards and its grants. Start here
    pod_links.py   one pod's links: adding, choosing, retiring and adopting them
    requests.py    deciding what a peer asks for on a link
    hbone.py       dialling and accepting HBONE links
    service.py     the relay process as a whole. worker.py is one of its threads, and messages.py is what they say
"""
