"""How much room a record may take, within the caps for itself, for its namespace and for the cluster.

A namespace may use up to a quarter of the cluster's room. The cluster's last quarter is a reserve, which is divided
equally between the namespaces: only one that has less than its part of that may draw on it. So a few busy namespaces
cannot leave the others with nothing.

A server's record has a flow for each client, so a scan takes the room of the namespaces that it scans. That is why a
namespace also has an allowance as a client: its flows in others' records may fill a sixteenth of the cluster's size.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple


class Room(NamedTuple):
    """An amount of room."""

    records: int = 0
    flows: int = 0
    size: int = 0  # in bytes

    def plus(self, other: "Room", times: int = 1) -> "Room":
        return Room(*(own + times * more for own, more in zip(self, other, strict=True)))


# A record is rewritten whole for every change, and etcd takes no object above 1.5 MiB.
RECORD_CAP = Room(1, 1000, 512 << 10)
_CAP_PER_MEBIBYTE = Room(192, 3072, 1 << 20)


class Quota:
    """Adds up the room that each namespace's workloads take, wherever their records are stored."""

    def __init__(self, max_mebibytes: int) -> None:
        self._cap = Room().plus(_CAP_PER_MEBIBYTE, max_mebibytes)
        self._cluster = Room()
        self._namespaces: defaultdict[str, Room] = defaultdict(Room)
        self._clients = Counter[str]()  # by namespace, the size of its flows in other namespaces' records

    def charge(self, namespace: str, usage: Room, times: int = 1) -> None:
        """With `times` of -1, this gives the room back."""
        self._cluster = self._cluster.plus(usage, times)
        self._namespaces[namespace] = self._namespaces[namespace].plus(usage, times)

    def charge_clients(self, sizes: Mapping[str, int], times: int = 1) -> None:
        for client, size in sizes.items():
            self._clients[client] += times * size
            if not self._clients[client]:
                del self._clients[client]

    def client_room(self, current: Mapping[str, int], client: str) -> int:
        """The size that a client namespace's flows may have in a record, where each now has the size in `current`."""
        return current.get(client, 0) + max(self._cap.size // 16 - self._clients[client], 0)

    def room(self, namespace: str, current: Room, namespaces: int) -> Room:
        """The most that a record which now takes `current` may take, in a cluster with that many namespaces."""
        limits = []
        for record_cap, record_used, cap, cluster_used, namespace_used in zip(
            RECORD_CAP, current, self._cap, self._cluster, self._namespaces[namespace], strict=True
        ):
            quarter = cap // 4
            in_common = 3 * quarter - cluster_used
            in_reserve = max(quarter // max(namespaces, 1), 1) - namespace_used
            free = min(max(in_common, in_reserve), quarter - namespace_used, cap - cluster_used)
            limits.append(min(record_used + max(free, 0), record_cap))
        return Room(*limits)
