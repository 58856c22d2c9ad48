"""What a source tells the cluster view, and what the view says has changed."""

from msgspec import Struct

from policy.addresses import Address
from policy.objects import EndpointSlice, Namespace, Node, Pod, Ref, Service, ServiceAccount, ServiceCIDR, TrustDomain
from policy.rules import Policy

Object = Namespace | ServiceAccount | Node | Pod | Service | EndpointSlice | ServiceCIDR | TrustDomain | Policy


class Deleted(Struct, frozen=True):
    ref: Ref


Event = Object | Deleted  # an object stands for its own creation or update


class Change(Struct):
    addresses: set[Address] = set()  # what policy makes of these may differ now
    vacated: set[Address] = set()  # these lost their pod, and their flows must not pass to the next
    policies: bool = False

    def add(self, other: "Change") -> None:
        self.addresses |= other.addresses
        self.vacated |= other.vacated
        self.policies |= other.policies
