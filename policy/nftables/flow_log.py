"""The rules that copy a flow's first packet to the agent, which logs denied and audited flows and records them all."""

from collections.abc import Iterable
from enum import StrEnum

from policy.flow import Direction
from policy.nftables.ipvs import TRANSLATED
from policy.nftables.layout import TABLE, Layout
from policy.nftables.syntax import Family

# The NFLOG group. A sidecar, which may share the node's network namespace, uses 5757 for held SYNs and 5758 as a lock.
FLOW_LOG_GROUP = 5759
# The node table's allowed flows have a group of their own, so that they cannot fill the socket that denials need.
ALLOWED_GROUP = 5761

# How many new flows a second are copied, for each reason, direction and IP version: in all, and from one source.
_MAX_RATE, _MAX_RATE_PER_SOURCE = 200, 50
# Allowed flows have lower limits, also for one server, since every pod has them all the time.
_MAX_ALLOWED_PER_SOURCE, _MAX_ALLOWED_PER_SERVER = 20, 40
_MAX_ASKED_PER_SOURCE = 2000
_BURST_SECONDS = 5
_HEADER_BYTES = 80  # enough for an IP header and the ports
_TRANSLATED_WORD = "translated"  # ends the prefix of an outgoing packet whose destination the node has changed


class LogReason(StrEnum):
    """Why the table copied a packet."""

    DENIED = "denied"
    AUDITED = "audited"  # any flow of a pod under audit: the agent works out whether there is a finding
    ALLOWED = "allowed"  # for the flow record alone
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
    flows = layout.dynamic_set(f"recent_{name}", " . ".join(key.values()), 10 if note is LogReason.AUDITED else 30)

    def limit(ends: str, address: str, rate: int) -> str:
        meters = layout.dynamic_set(f"recent_{ends}_{name}", family.address_type, _BURST_SECONDS)
        return f"update {meters} {{ {address} limit rate over {_rate(rate)} }} return"

    is_allowed, on_node = note is LogReason.ALLOWED, layout.table == TABLE
    rules = [
        f"{flow} {flows} return",
        limit("sources", source, _MAX_ALLOWED_PER_SOURCE if is_allowed else _MAX_RATE_PER_SOURCE),
    ]
    if is_allowed and direction is Direction.INGRESS:
        rules.append(limit("servers", f"{family.header} daddr", _MAX_ALLOWED_PER_SERVER))
    rules += [f"limit rate over {_rate(_MAX_RATE)} return", f"add {flows} {{ {flow} }}"]
    log = f"log group {ALLOWED_GROUP if is_allowed and on_node else FLOW_LOG_GROUP}"
    log += f" snaplen {_HEADER_BYTES}" if is_allowed else ""
    if on_node and direction is Direction.EGRESS:
        rules += (f'{match} {log} prefix "{note} {direction} {_TRANSLATED_WORD}" return' for match in TRANSLATED)
    rules.append(f'{log} prefix "{note} {direction}"')
    return f"jump {layout.fixed_chain(name, rules)}"


def record_and_accept(layout: Layout, direction: Direction, family: Family) -> str:
    """The node table's verdict for an allowed packet, while flows are recorded."""
    rules = [log_statement(layout, LogReason.ALLOWED, direction, family), "accept"]
    return f"goto {layout.fixed_chain(f'record_{direction}{family.version}', rules)}"


def record_in_pod(
    layout: Layout, direction: Direction, families: Iterable[Family], unless: Iterable[str], allow: str
) -> str:
    """A pod table's verdict in place of `allow`. A packet that has any of the matches in `unless` is not copied."""
    rules = [f"{match} {allow}" for match in unless]
    for family in families:
        rules.append(f"meta nfproto {family.name} {log_statement(layout, LogReason.ALLOWED, direction, family)}")
    return f"goto {layout.fixed_chain(f'record_{direction}', [*rules, allow])}"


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
    reason, direction = prefix.removesuffix(_TRANSLATED_WORD).split()
    return LogReason(reason), Direction(direction)


def is_translated(prefix: str) -> bool:
    """Whether the node table says that an outgoing packet's destination may not be the one that its client dialled."""
    return prefix.endswith(_TRANSLATED_WORD)


def _rate(per_second: int) -> str:
    return f"{per_second}/second burst {per_second * _BURST_SECONDS} packets"
