"""The names for which each of a node's pods has been given each address, by a trusted resolver.

A name is *live* at an address until it expires, and only then admits new flows. An expired one is kept for as long as
the pod has a flow with that address, within a limit, since open flows are decided again whenever policy changes.

The event loop changes this while worker threads read it. That is safe because each read is a single operation on a
dict. A reader that misses a change gets its address from the next `take_changed`.
"""

import math
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from ipaddress import ip_network

from policy.addresses import Address, AddressSet
from policy.objects import Ref

MAX_LIVE_PER_POD = 4096  # pairs of a name and an address. Beyond that, the one that was seen longest ago expires
MAX_EXPIRED_PER_POD = 4096  # the pairs that are kept for open flows
MAX_NAMES_PER_ADDRESS = 32

_METADATA_SERVICES = (
    *("100.100.100.200/32", "168.63.129.16/32", "192.0.0.192/32"),  # Alibaba's, Azure's and Oracle's
    *("fd00:ec2::/32", "fd20:ce::254/128", "fd00:c1::a9fe:a9fe/128"),  # Amazon's, Google's and Oracle's
)
_SPECIAL_NETWORKS = (
    *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"),
    *("::/96", "::ffff:0:0/96", "64:ff9b::a9fe:0/112", "fe80::/10", "ff00::/8"),
)
# Whoever owns a name can point it anywhere, so no name ever stands for these.
NEVER_NAMED = AddressSet.of(map(ip_network, (*_METADATA_SERVICES, *_SPECIAL_NETWORKS)))


class _PodNames:
    def __init__(self) -> None:
        self.names: dict[Address, tuple[str, ...]] = {}  # expired or not, with the latest first
        self.live = OrderedDict[tuple[Address, str], float]()  # the expiry of each, with the latest seen last
        self.next_expiry = math.inf

    def count_expired(self) -> int:
        return sum(map(len, self.names.values())) - len(self.live)


_NOTHING = _PodNames()


class LearntNames:
    """Expiries are in Unix time."""

    def __init__(self) -> None:
        self._pods: dict[Ref, _PodNames] = {}
        self._changed: set[Address] = set()

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def take_changed(self) -> set[Address]:
        """The addresses whose live names have changed for some pod since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def names(self, pod: Ref, address: Address, *, expired_too: bool = False) -> tuple[str, ...]:
        known = self._pods.get(pod, _NOTHING)
        return tuple(name for name in known.names.get(address, ()) if expired_too or (address, name) in known.live)

    def addresses(self, pod: Ref) -> list[Address]:
        return list(self._pods.get(pod, _NOTHING).names)

    def known_among(self, addresses: Iterable[Address]) -> set[Address]:
        """Those for which some pod has a name, expired or not."""
        wanted = set(addresses)  # there may be a whole cluster's, and an intersection walks only its smaller side
        return {address for known in self._pods.values() for address in known.names.keys() & wanted}

    def known_within(self, networks: AddressSet) -> set[Address]:
        return {address for known in self._pods.values() for address in known.names if address in networks}

    def expired_addresses(self, pod: Ref) -> list[Address]:
        """The addresses that have an expired name."""
        known = self._pods.get(pod, _NOTHING)
        return [at for at, names in known.names.items() if not all((at, name) in known.live for name in names)]

    def is_overgrown(self, pod: Ref) -> bool:
        """Whether `drop_expired` is overdue. That leaves at most half as many, so it is not soon due again."""
        return self._pods.get(pod, _NOTHING).count_expired() > 2 * MAX_EXPIRED_PER_POD

    def records(self, pod: Ref) -> Iterator[tuple[Address, str, float]]:
        """Each name with its address and expiry, in an order in which `add` restores them."""
        known = self._pods.get(pod, _NOTHING)
        for address, names in known.names.items():
            yield from ((address, name, known.live.get((address, name), 0.0)) for name in reversed(names))

    def add(self, pod: Ref, address: Address, names: Sequence[str], expiry: float, now: float) -> None:
        """Note one answer's names for an address. An earlier answer that lasts longer still counts."""
        known = self._pods.get(pod) or self._pods.setdefault(pod, _PodNames())
        merged = tuple(dict.fromkeys((*names, *known.names.get(address, ()))))
        known.names[address] = merged[:MAX_NAMES_PER_ADDRESS]
        for name in names if expiry > now else ():
            earlier = known.live.get((address, name), 0.0)
            if not earlier:
                self._changed.add(address)
            known.live[address, name] = max(expiry, earlier)
            known.live.move_to_end((address, name))
            known.next_expiry = min(known.next_expiry, expiry)
        for name in merged[MAX_NAMES_PER_ADDRESS:]:
            self._expire(known, address, name)
        while len(known.live) > MAX_LIVE_PER_POD:
            self._expire(known, *next(iter(known.live)))

    def expire(self, now: float) -> None:
        for known in self._pods.values():
            if known.next_expiry <= now:
                for address, name in [pair for pair, expiry in known.live.items() if expiry <= now]:
                    self._expire(known, address, name)
                known.next_expiry = min(known.live.values(), default=math.inf)

    def drop_expired(self, pod: Ref, addresses: Collection[Address]) -> None:
        """Forget the expired names of these addresses, with which the pod has no flow.

        If too many others remain, the newest addresses lose theirs too. That spares the longest connections.
        """
        known = self._pods.get(pod, _NOTHING)
        for address in known.names.keys() & addresses:
            self._drop_expired_at(pod, address)
        excess, newest_last = known.count_expired() - MAX_EXPIRED_PER_POD, list(known.names)
        while excess > 0:
            excess -= self._drop_expired_at(pod, newest_last.pop())

    def forget_within(self, networks: AddressSet) -> None:
        """Forget every pod's names for the addresses in these networks."""
        for address in self.known_within(networks):
            for known in self._pods.values():
                for name in known.names.pop(address, ()):
                    self._expire(known, address, name)

    def forget(self, pod: Ref) -> None:
        self._changed.update(self._pods.pop(pod, _NOTHING).names)

    def _drop_expired_at(self, pod: Ref, address: Address) -> int:
        """Returns how many names the address has lost."""
        names, live = self._pods[pod].names, self.names(pod, address)
        dropped = len(names[address]) - len(live)
        if live:
            names[address] = live
        else:
            del names[address]
        return dropped

    def _expire(self, known: _PodNames, address: Address, name: str) -> None:
        if known.live.pop((address, name), None):
            self._changed.add(address)
