"""The rules that copy the first packet of a denied or audited flow to the agent, which logs the flow."""

from enum import StrEnum

from policy.flow import Direction
from policy.nftables.layout import Layout
from policy.nftables.syntax import Family

# The NFLOG group. A sidecar, which may share the node's network namespace, uses 5757 for held SYNs and 5758 as a lock.
FLOW_LOG_GROUP = 5759

# How many new flows a second are copied, for each reason, direction and IP version: in all, and from one source.
_MAX_RATE, _MAX_RATE_PER_SOURCE = 200, 50
_MAX_ASKED_PER_SOURCE = 2000
_BURST_SECONDS = 5


class LogReason(StrEnum):
    """Why the table copied a packet."""

    DENIED = "denied"
    AUDITED = "audited"  # any flow of a pod under audit: the agent works out whether there is a finding
    UNKNOWN_ADDRESS = "unknown_address"  # it was dropped, and a name that the table has yet to learn may allow it


def log_statement(layout: Layout, note: LogReason, direction: Direction, family: Family) -> str:
    """A statement that copies the packet to the agent, within the rate limits, and then carries on.

    A flow that was copied recently is skipped before it counts against the limits, so that busy flows cannot crowd out
    a rare one.
    """
    source, name = f"{family.header} saddr", f"{note}_{direction}{family.version}"
    key = {source: family.address_type, f"{family.header} daddr": family.address_type}
    key |= {"meta l4proto": "inet_proto", "th dport": "inet_service"}
    if note is LogReason.DENIED:  # every attempt is logged, though not its retransmissions
        key["th sport"] = "inet_service"
    flow = " . ".join(key)
    flows = layout.dynamic_set(f"recent_{name}", " . ".join(key.values()), 30 if note is LogReason.DENIED else 10)
    sources = layout.dynamic_set(f"recent_sources_{name}", family.address_type, _BURST_SECONDS)
    rules = [
        f"{flow} {flows} return",
        f"update {sources} {{ {source} limit rate over {_rate(_MAX_RATE_PER_SOURCE)} }} return",
        f'limit rate {_rate(_MAX_RATE)} log prefix "{note} {direction}" group {FLOW_LOG_GROUP}'
        f" add {flows} {{ {flow} }}",
    ]
    return f"jump {layout.fixed_chain(name, rules)}"


def ask_agent(layout: Layout, family: Family, silence: str) -> str:
    """A statement that stops a packet which only a DNS name could allow, and leaves it to the agent to send or refuse.

    Beyond its sender's rate limit, the packet carries on.
    """
    senders = layout.dynamic_set(f"asking_sources{family.version}", family.address_type, _BURST_SECONDS)
    copy = f'log prefix "{LogReason.UNKNOWN_ADDRESS} {Direction.EGRESS}" group {FLOW_LOG_GROUP}'
    rules = [log_statement(layout, LogReason.DENIED, Direction.EGRESS, family), copy, silence]
    chain = layout.fixed_chain(f"unknown_address{family.version}", rules)
    return f"update {senders} {{ {family.header} saddr limit rate {_rate(_MAX_ASKED_PER_SOURCE)} }} goto {chain}"


def read_prefix(prefix: str) -> tuple[LogReason, Direction]:
    """Parse the NFLOG prefix that `log_statement` gives a packet. Raises ValueError for any other."""
    reason, direction = prefix.split()
    return LogReason(reason), Direction(direction)


def _rate(per_second: int) -> str:
    return f"{per_second}/second burst {per_second * _BURST_SECONDS} packets"
