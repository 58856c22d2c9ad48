"""The relay process as the node sees it: its program, and its workers' sockets in the run directory."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from proxy.links.messages import Abort
from proxy.links.worker import connect

PROGRAM = Path(__file__).parent.parent / "relay" / "watchword-relay"

_FOLDER = "relays"
_ABORT_TIMEOUT = 2.0


def socket_prefix(run_directory: Path, name: str) -> Path:
    """The path of a relay's sockets, without the number of each worker."""
    return run_directory / _FOLDER / name


def worker_socket(prefix: Path, index: int) -> Path:
    return prefix.with_name(f"{prefix.name}.{index}")


def start_beside_agent(prefix: Path) -> subprocess.Popen[bytes]:
    """Start a relay that goes on if the agent dies, and exits once it has neither an agent nor a link."""
    command = [str(PROGRAM), "--exit-when-idle", str(prefix)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True)


def start_private() -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start a relay with one worker, which only this process can reach, and whose links end with it."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        return subprocess.Popen([PROGRAM, "-"], stdin=theirs.fileno(), stdout=subprocess.DEVNULL), ours


def worker_sockets(run_directory: Path) -> Iterator[Path]:
    """The sockets of every relay that is running on the node. Those that dead ones have left are removed."""
    for path in (run_directory / _FOLDER).glob("*.[0-9]"):
        try:
            connect(path).close()
        except (ConnectionRefusedError, FileNotFoundError):
            path.unlink(missing_ok=True)
            continue
        except BlockingIOError:  # it is alive, and its backlog is full
            pass
        yield path


def abort_links(path: Path, *, even_with_agent: bool) -> None:
    """Have a worker reset all its links, and wait a moment until it has. Blocks."""
    with suppress(OSError), connect(path) as sock:
        sock.settimeout(_ABORT_TIMEOUT)
        sock.send(msgspec.msgpack.encode(Abort(even_with_agent)))
        sock.recv(1)  # it closes the connection when it is done
