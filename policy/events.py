"""The events that a source, such as files or the API server, gives a Cluster, and the Change that they cause."""

from msgspec import Struct

from policy.addresses import Address
from policy.objects import (
    AddressClaim,
    EndpointSlice,
    Namespace,
    Node,
    Pod,
    PodPool,
    Ref,
    Service,
    ServiceAccount,
    ServiceCIDR,
    TrustDomain,
)
from policy.rules import Policy

Object = (
    Namespace
    | ServiceAccount
    | Node
    | Pod
    | Service
    | EndpointSlice
    | ServiceCIDR
    | TrustDomain
    | Policy
    | AddressClaim
    | PodPool
)


class Deleted(Struct, frozen=True):
    """The event for an object's deletion."""

    ref: Ref


Event = Object | Deleted  # an object stands for its own creation or update


class Change(Struct):
    """What some events may have changed, and so what has to be decided again."""

    addresses: set[Address] = set()  # flows with these addresses may be decided differently
    vacated: set[Address] = set()  # these lost their pod, and the next pod there must not inherit its flows
    policies: bool = False  # a policy, an access-policy annotation or the federation has changed
    frontends: bool = False  # a Service, an EndpointSlice or a host port has changed
    looked_up: set[Address] = set()  # some local pod has learnt a name for each of these, or one has expired

    def add(self, other: "Change") -> None:
        self.addresses |= other.addresses
        self.vacated |= other.vacated
        self.policies |= other.policies
        self.frontends |= other.frontends
        self.looked_up |= other.looked_up
