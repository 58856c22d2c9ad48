"""Passing a node from a running agent to a new one, with no connection lost.

**One process at most may write with a tunnel's keys.** The old agent stops a tunnel before it sends its state, and goes
on with it only if it knows that it has not sent `Commit`. The new one uses no state until it has read `Commit`. A death
in between closes the sockets, which resets their connections.
"""
