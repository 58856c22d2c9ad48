"""Ways to build up a backlog of connects in a lab, and to see whether service comes back afterwards."""

import os
import signal
import time
from contextlib import contextmanager, suppress

from tests.lab.site import eventually, state_of

RECOVERY = 5  # the seconds within which service must be back


def start_connecting(site, source, destination, port, source_port=0, far=None):
    client = site.socket(source)
    client.bind(("", source_port))
    client.setblocking(False)
    client.connect_ex((str((far or site).address(destination)), port))
    return client


def is_connected(client):
    with suppress(OSError):
        return bool(client.getpeername())
    return False


def pending_dials(site, target, *ports):
    """How many sockets of the pod are waiting for an answer from these ports."""
    rows = (line.split() for line in site.run(target, "cat", "/proc/net/tcp").splitlines()[1:])
    return sum(int(remote[-4:], 16) in ports and state == "02" for _, _, remote, state, *_ in rows)


def drop_at(site, node, match):
    chain = f"chain early {{ type filter hook prerouting priority -400; {match} drop; }}"
    site.run(node, "nft", "-f", "-", stdin=f"table inet outage {{\n{chain}\n}}")


def stop_dropping(site, node):
    site.run(node, "nft", "delete", "table", "inet", "outage")


@contextmanager
def stalled(site, node):
    agent = site.agent_pid(node)
    os.kill(agent, signal.SIGSTOP)
    try:
        eventually(lambda: state_of(agent) == "T")
        yield
    finally:
        os.kill(agent, signal.SIGCONT)


def give_up_on(connect, *, rounds, at_once, patience):
    """Start connects in rounds, and close each round when its patience is over."""
    for _ in range(rounds):
        clients = [connect() for _ in range(at_once)]
        time.sleep(patience)  # the client's own timeout
        for client in clients:
            client.close()


def assert_served_soon(connect):
    """For more connects than a pool of idle tunnels is likely to hold."""
    clients = [connect() for _ in range(20)]
    eventually(lambda: all(map(is_connected, clients)), RECOVERY)
