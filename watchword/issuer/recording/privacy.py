"""What a namespace may learn of its own workloads' flows.

It learns who called it. It does not learn who answered, in another namespace, at an address that it dialled: by
scanning, it could then map every other tenant's workloads. Such a flow is redacted in the namespace's own record, and
kept whole in a second record, in Watchword's namespace.
"""

from typing import NamedTuple

from msgspec.structs import replace

from policy.flow import Direction
from policy.objects import Ref
from watchword.kube.names import flow_record_name
from watchword.kube.resources import FLOW_RECORDS
from watchword.observability.flow_record import ANY, FlowKey, RecordedEnd, RecordedFlow, is_denied, is_service

UNNAMED = RecordedEnd()


class RecordId(NamedTuple):
    """Names a FlowRecord by its workload and by the namespace that it is stored in."""

    namespace: str  # the workload's
    workload: str
    stored_in: str

    @property
    def for_administrators(self) -> bool:
        return self.stored_in != self.namespace

    @property
    def ref(self) -> Ref:
        name = flow_record_name(self.namespace, self.workload, for_administrators=self.for_administrators)
        return Ref(FLOW_RECORDS.kind, self.stored_in, name)


def split(flow: RecordedFlow, system_namespace: str, trust_domain: str) -> list[tuple[RecordId, RecordedFlow]]:
    """The records that a flow goes in, each with the flow as its readers may see it."""
    key, subject = flow.key, flow.key.subject
    own = RecordId(subject.namespace, subject.workload, subject.namespace)
    # Readers take a flow with no peer and a `dialled` for the redacted twin of another, so a whole one has neither.
    whole = replace(flow, key=replace(key, dialled="")) if key.peer == UNNAMED else flow
    if subject.namespace == system_namespace or not _must_redact(key, trust_domain):
        return [(own, whole)]
    return [(own, replace(flow, key=_redacted(key))), (own._replace(stored_in=system_namespace), whole)]


def is_redacted(key: FlowKey) -> bool:
    return key.peer == UNNAMED and bool(key.dialled)


def _must_redact(key: FlowKey, trust_domain: str) -> bool:
    if key.direction is Direction.INGRESS:
        return False
    peer, own = key.peer, key.subject.namespace
    if peer.namespace:
        return peer.namespace != own
    if peer.identity.startswith(f"spiffe://{trust_domain}/"):  # another mesh shares the trust domain
        return not peer.identity.startswith(f"spiffe://{trust_domain}/ns/{own}/")
    # The address behind another namespace's Service is that namespace's business too. ANY may stand for such a Service.
    through_foreign_service = is_service(key.dialled) and not key.dialled.startswith(f"{own}/")
    return bool(peer.node) or through_foreign_service or key.dialled == ANY or is_redacted(key)


def _redacted(key: FlowKey) -> FlowKey:
    # Whether a server that denied the connection is enrolled is none of the client's business.
    if is_denied(key):
        key = replace(key, mtls=False, predates_enrolment=False)
    return replace(key, peer=UNNAMED, port=0, dialled=key.dialled or ANY)
