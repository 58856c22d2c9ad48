"""A contender while it runs, and what its processes cost."""

from collections.abc import Callable

from msgspec import Struct

from bench import processes
from bench.testbed import Testbed

AES_128_GCM, AES_256_GCM = "TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384"


class Proxies(Struct, frozen=True):
    testbed: Testbed
    host: str  # what the client dials to reach the server
    pids: tuple[int, ...] = ()  # each stands for its descendants too; with no mesh there are none
    full_handshakes: Callable[[], int] = lambda: 0  # a running count
    facts: dict[str, str] = {}  # for the result
    cipher_suites: tuple[str, ...] = (AES_128_GCM,)  # those that the wire may show

    def cpu_seconds(self) -> float:
        return sum(map(processes.cpu_seconds, processes.with_descendants(self.pids)))

    def resident_bytes(self) -> int:
        return sum(map(processes.resident_bytes, processes.with_descendants(self.pids)))
