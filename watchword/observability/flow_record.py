"""The lasting record of who has talked to whom, and the nodes' reports from which the issuer's leader builds it.

These types are stored in custom resources, so a later version must be able to read every field.
"""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from policy.flow import Direction
from policy.ports import Protocol
from policy.steps import Step

ANY = "*"  # in `dialled`, alone or in place of the address: it is not known, or there were too many


class RecordedEnd(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """One end of a flow: a workload, a foreign identity, a node, a DNS name or an address.

    A workload has all of the first three fields, and each other kind has only its own. An end with no field stands for
    a peer that is not named, because its reader may not know it or because there were too many.
    """

    namespace: str = ""
    workload: str = ""  # as the commands take it after the namespace: deploy/web, or just the name of a lone pod
    service_account: str = ""
    identity: str = ""
    node: str = ""
    domain_name: str = ""
    address: str = ""
    ambient: bool = False  # the workload is in Istio's ambient mesh


class RecordedAnswer(Struct, frozen=True, omit_defaults=True):
    """A verdict, with the step, policy and rule that gave it."""

    verdict: Literal["allow", "deny"]
    step: Step
    kind: str = ""
    policy: str = ""
    rule: str = ""


class FlowKey(Struct, frozen=True, omit_defaults=True, kw_only=True, rename="camel"):
    """What the connections that are counted together have in common. It is one side's view, as a log line is."""

    direction: Direction
    subject: RecordedEnd  # the workload for which this was decided: the client on egress, the server on ingress
    peer: RecordedEnd
    protocol: Protocol | None = None  # None for one that has no ports, such as ICMP
    port: int = 0  # the server's. With a protocol, zero stands for ports that were too many to keep apart
    mtls: bool = False
    answer: RecordedAnswer
    audit: RecordedAnswer | None = None  # what enforcing the audited policies would answer, if its verdict differs
    outcome: str  # as in the log
    dialled: str = ""  # on egress, what the client asked for: NAMESPACE/svc/SERVICE:PORT, ADDRESS:PORT or NAME:PORT
    denied_by_destination: bool = False  # on egress, this side allows it and the server's side does not
    predates_enrolment: bool = False  # it is plaintext, and would be under mTLS if it were made again


def is_denied(key: FlowKey) -> bool:
    return key.answer.verdict == "deny" or key.denied_by_destination


def is_service(dialled: str) -> bool:
    return "/svc/" in dialled


class RecordedFlow(Struct, omit_defaults=True, kw_only=True, rename="camel"):
    """The connections that share a key."""

    key: FlowKey
    first_seen: datetime
    last_seen: datetime
    count: int  # zero if connections have only stayed open
    sampled: bool = False  # not every connection was counted, so `count` is the least that there were
    pod: str = ""  # the name of the subject's pod that had the latest


class FlowBatch(Struct, omit_defaults=True, kw_only=True, rename="camel"):
    """What one node has seen in one period, and had not reported before."""

    sequence: int  # greater than that of every earlier batch of the node, even one from another agent
    since: datetime
    until: datetime
    flows: list[RecordedFlow] = []
    left_out: dict[str, int] = {}  # by namespace, the connections for which there was no room


class FlowReport(Struct, omit_defaults=True):
    """The `spec` of a FlowReport, which is named after its node.

    The agent keeps a batch in it until the leader has set the report's `status.recorded` to that `sequence` or more.
    """

    batches: list[FlowBatch] = []


class FlowRecord(Struct, omit_defaults=True, kw_only=True, rename="camel"):
    """The `spec` of a FlowRecord, which has the flows of one workload as their subject."""

    namespace: str
    workload: str
    flows: list[RecordedFlow] = []
    left_out: int = 0  # the connections for which there was no room
    last_left_out: datetime | None = None


class Coverage(Struct, omit_defaults=True, kw_only=True, rename="camel"):
    """The period for which the records of a namespace speak."""

    since: datetime  # when recording began. Flows that were last seen over `retention_days` ago have gone
    retention_days: int
    left_out: int = 0  # the namespace's connections that are in no record, for lack of room on a node or in the cluster
    refused: int = 0  # those of `left_out` that are there because the leader did not believe a node's report
    last_left_out: datetime | None = None
