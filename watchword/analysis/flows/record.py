"""The `connection` line of an agent's log.

A log file is untrusted input, and `suggest` writes its values into policies. So these types check their fields as they
are decoded.
"""

import functools
import re
from datetime import datetime
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, field

from identity.spiffe import SpiffeID
from policy.addresses import parse_address
from policy.decide import Step
from policy.federation import HBONE_PORT
from policy.flow import Direction
from policy.ports import MAX_PORT, Protocol

NAME = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_ACCOUNT_PATH = re.compile(f"/ns/({NAME})/sa/({NAME})")
LOGGED_DOMAIN_NAME = re.compile(r"[a-z0-9_.-]{1,253}")  # never a wildcard

# A log repeats a few addresses and identities many times.
_address = functools.lru_cache(4096)(lambda text: str(parse_address(text)))
_identity = functools.lru_cache(4096)(SpiffeID.parse)


class LoggedAccount(NamedTuple):
    """The ServiceAccount that a pod's identity names."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/sa/{self.name}"


@functools.lru_cache(4096)
def _account(identity: str) -> LoggedAccount:
    match = _ACCOUNT_PATH.fullmatch(_identity(identity).path)
    if not match:
        raise ValueError("a pod's identity must name a ServiceAccount")
    return LoggedAccount(*match.groups())


class LoggedEnd(Struct, omit_defaults=True):
    """The source or the destination of a logged connection."""

    address: str
    port: Annotated[int, Meta(ge=0, le=MAX_PORT)]
    pod: str | None
    identity: str | None
    node: str | None = None  # the node that has this address, where that is known
    federated: bool = False
    ambient: bool = False  # a TrustDomain covers it as a pod of Istio's ambient mesh
    domain_name: str | None = field(default=None, name="name")  # under which the source last looked the address up

    def __post_init__(self) -> None:
        self.address = _address(self.address)
        if self.domain_name is not None and not LOGGED_DOMAIN_NAME.fullmatch(self.domain_name):
            raise ValueError("a name must be a DNS name")
        if self.pod is not None:
            if self.identity is None or not self.pod.startswith(f"{_account(self.identity).namespace}/"):
                raise ValueError("a pod must have an identity of its own namespace")
        elif self.identity is not None and not _identity(self.identity).path:
            raise ValueError("an identity must name a workload")

    @property
    def account(self) -> LoggedAccount | None:
        return _account(self.identity) if self.pod and self.identity else None

    @property
    def withheld(self) -> bool:
        """Whether it is a server of another namespace, which a tenant's record knows only as what was dialled."""
        return False

    @property
    def service(self) -> str | None:
        """For a withheld server, the Service that was dialled, as NAMESPACE/NAME."""
        return None

    @property
    def unnamed(self) -> bool:
        """Whether it stands for the peers that a record has counted together, because they were too many."""
        return not (self.address or self.pod or self.identity or self.node or self.domain_name or self.withheld)

    @property
    def name(self) -> str:
        """The pod, node or address, as `watchword explain` takes it."""
        return self.pod or self.node or self.address

    @property
    def principal(self) -> str:
        """The ServiceAccount, foreign identity or DNS name if there is one, and otherwise the same as `name`."""
        return str(self.account or self.identity or self.node or self.domain_name or self.name)

    @property
    def label(self) -> str:
        """Like `name`, with the DNS name beside an address."""
        return f"{self.domain_name} ({self.name})" if self.domain_name else self.name


class LoggedAnswer(Struct, kw_only=True):
    """A verdict, with the step, policy and rule that gave it."""

    verdict: Literal["allow", "deny"]
    step: Step
    kind: str | None
    policy: str | None
    rule: str | None

    @property
    def reason(self) -> str:
        if self.policy is None:
            return self.step
        return f"{self.kind} {self.policy}" + (f", rule {self.rule}" if self.rule else "")


class LoggedAudit(LoggedAnswer, kw_only=True):
    """The answer that enforcing audit mode would give. It is logged only if its verdict is different."""

    finding: Literal["would be denied", "would be allowed"]


class LogRecord(LoggedAnswer, kw_only=True, omit_defaults=True):
    """One agent's side of a connection: the sender's egress, or the receiver's ingress."""

    time: Annotated[datetime, Meta(tz=True)]
    event: Literal["connection"]
    node: str
    direction: Direction
    protocol: Protocol | None
    source: LoggedEnd
    destination: LoggedEnd
    mtls: bool
    outcome: str
    by: str | None = None  # "proxy" or "table"
    audit: LoggedAudit | None = None
    peer_serial: str | None = None
    service: str | None = None  # that the client dialled
    limit: str | None = None  # the limit that refused a connection which policy allows
    predates_enrolment: bool = False  # it is plaintext, and would be under mTLS if it were made again

    def __post_init__(self) -> None:
        if self.subject.pod is None:
            raise ValueError(f"{self.direction} is decided only for a pod")
        if self.source.domain_name:
            raise ValueError("only a destination has a DNS name")

    @property
    def count(self) -> int:
        """How many connections it stands for. A flow of the lasting record has many."""
        return 1

    @property
    def denied_by_destination(self) -> bool:
        """Whether this side allowed it, and is known to have been denied by the other. Only the record knows that."""
        return False

    @property
    def subject(self) -> LoggedEnd:
        return self.destination if self.direction is Direction.INGRESS else self.source

    @property
    def peer(self) -> LoggedEnd:
        return self.source if self.direction is Direction.INGRESS else self.destination

    @property
    def port(self) -> str:
        return f"{self.destination.port}/{self.protocol}" if self.protocol else "no port"

    @property
    def plaintext(self) -> bool:
        """Whether a rule's `group: Plaintext` matches it."""
        return self.protocol is Protocol.TCP and not self.mtls

    @property
    def on_hbone_port(self) -> bool:
        """Whether it is TCP between two pods to the HBONE port, and so may be a link that hides the true ports."""
        between_pods = self.source.pod is not None and self.destination.pod is not None
        return between_pods and self.protocol is Protocol.TCP and self.destination.port == HBONE_PORT

    @property
    def went_through(self) -> bool:
        """Whether it connected, as far as this agent knows. It does not learn the fate of one that is not proxied."""
        return self.outcome in ("connected", "direct", "open") and not self.denied_by_destination


class EndRecord(LogRecord, kw_only=True, omit_defaults=True):
    """The `connection ended` line. It has no decision, but the connection was allowed, so the filters take it so."""

    event: Literal["connection ended"]  # type: ignore[assignment]
    sent_bytes: Annotated[int, Meta(ge=0)]
    received_bytes: Annotated[int, Meta(ge=0)]
    seconds: Annotated[float, Meta(ge=0)]
    verdict: Literal["allow"] = "allow"
    step: Step = Step.DEFAULT
    kind: None = None
    policy: None = None
    rule: None = None
    outcome: str = "connected"

    @property
    def bytes_by_sender(self) -> tuple[int, int]:
        """The client's, and the server's."""
        own = self.sent_bytes, self.received_bytes
        return own if self.direction is Direction.EGRESS else own[::-1]
