"""A lab as the tests use it: ordinary blocking sockets in its pods, and the agents' logs."""

import ctypes
import json
import os
import signal
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from cryptography import x509

from identity.bundle_text import to_pem
from kernel.inet import FAMILIES
from kernel.unix import peer_of
from policy.cluster import Cluster
from policy.objects import Node
from proxy.capture.marks import Mark
from proxy.links.process import worker_sockets
from proxy.links.worker import connect
from tests import manifests as m
from watchword.agent.protocol import Call, Status
from watchword.analysis.ends.resolver import addresses_of
from watchword.analysis.placement import manifest_of
from watchword.lab.client import Lab
from watchword.lab.protocol import Datapath, LabOptions
from watchword.verify.wire import Tap

PATIENCE = 15  # for what should happen
SILENCE = 1.3  # for what should not: longer than the first retransmission of a SYN
FROM_CLIENT = [{"from": [{"podSelector": m.apps("client")}]}]
CLIENT, SERVER = "shop/client", "shop/server"
# The datapath of every lab whose test asks for none: WATCHWORD_DATAPATH=redirect pytest tests/lab/test_policy.py
DATAPATH = Datapath(os.environ.get("WATCHWORD_DATAPATH", "routed"))
PR_CAPBSET_DROP, CAP_SYS_ADMIN = 24, 21
PROGRAMS = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}


def two_pods(mesh="audit", client_node="node-a"):
    """With `audit`, the two talk over mTLS and nothing is denied."""
    return [
        m.node("node-a", ["172.18.0.2"], ["10.244.1.0/24"]),
        m.node("node-b", ["172.18.0.3"], ["10.244.2.0/24"]),
        m.namespace("shop", mesh),
        m.pod(CLIENT, client_node),
        m.pod(SERVER, "node-b"),
    ]


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def read(sock, count):
    data = bytearray()
    while len(data) < count and (more := sock.recv(min(count - len(data), 1 << 20))):
        data += more
    return bytes(data)


def read_to_end(sock):
    return read(sock, 1 << 40)


def talks(one, other, message=b"hello"):
    """Whether a message gets across in both directions."""
    one.sendall(message)
    other.sendall(message)
    return read(other, len(message)) == read(one, len(message)) == message


def leaked(*taps):
    """Whether the words "a secret" have crossed a node in the clear since the last look."""
    packets = [packet for tap in taps for packet in tap.packets()]
    return any(b"a secret" in packet.payload for packet in packets)


def is_cut(end):
    """Within a second, and with the application doing nothing but wait."""
    end.settimeout(1)
    try:
        while end.recv(65536):
            pass
    except (ConnectionResetError, ConnectionAbortedError):
        return True
    return False


def arrives(receiver, sender, destination):
    receiver.settimeout(0.5)
    sender.sendto(b"datagram", destination)
    with suppress(TimeoutError):
        return receiver.recv(100) == b"datagram"
    return False


def udp(site, target, port=0, address=""):
    sock = site.socket(target, kind=socket.SOCK_DGRAM)
    sock.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    sock.bind((address, port))
    return sock


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def state_of(pid):
    """The letter that `ps` shows, or None if there is no such process."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return None


def unprivileged_thread():
    """A lab that is started from it takes a user namespace. Only that thread and its children lose the capability."""
    return ThreadPoolExecutor(initializer=ctypes.CDLL(None).prctl, initargs=(PR_CAPBSET_DROP, CAP_SYS_ADMIN))


def abort(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


class Site:
    def __init__(self, lab):
        self.lab = lab
        self.cluster = Cluster()
        self.resources = ExitStack()
        self.is_up = True
        self.unready_agents = set()  # the nodes whose agent the test leaves stopped or not ready
        self._expected_errors = []
        self._listeners = {}

    def expect_error(self, event, **fields):
        """The agents must log this error before the test ends. Each field is a text that the line's field contains."""
        self._expected_errors.append({"event": event, **fields})

    def assert_sound(self):
        """The agents have logged the expected errors and no others, and those that should be running answer."""

        def matches(line, expected):
            return all(text in line.get(field, "") for field, text in expected.items())

        lines, expected = self.logs(level="error"), self._expected_errors
        assert [line for line in lines if not any(matches(line, error) for error in expected)] == []
        assert [error for error in expected if not any(matches(line, error) for line in lines)] == []
        for node in self.lab.describe().agent_directories.keys() - self.unready_agents:
            self.status(node)

    def down(self):
        """End the lab before the test does."""
        self.assert_sound()
        self.is_up = False
        assert self.lab.down()

    def apply(self, *documents):
        self.lab.apply(documents)
        self.cluster = Cluster(manifest_of(each).object for each in self.lab.describe().documents)

    def address(self, target, version=None):
        return next(each for each in addresses_of(self.cluster, target) if version in (None, each.version))

    def socket(self, target, version=None, kind=socket.SOCK_STREAM, protocol=0):
        sock = self.lab.open_socket(target, FAMILIES[self.address(target, version).version], kind, protocol)
        sock.settimeout(PATIENCE)
        return self.resources.enter_context(sock)

    def listen(self, target, port, version=None):
        """The pod's listener on the wildcard address, made at first use."""
        key = target, port, self.address(target, version).version
        if key not in self._listeners or self._listeners[key].fileno() < 0:
            listener = self._listeners[key] = self.socket(target, version)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if listener.family == socket.AF_INET6:
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            listener.bind(("", port))
            listener.listen(1024)
        return self._listeners[key]

    def accept(self, target, port, version=None):
        accepted, _ = self.listen(target, port, version).accept()
        accepted.settimeout(PATIENCE)
        return self.resources.enter_context(accepted)

    def connect(self, source=CLIENT, destination=SERVER, port=8080, version=None, source_port=0, far=None):
        """The client's and the server's end of a new connection. The server may be in a linked site, `far`."""
        far = far or self
        far.listen(destination, port, version)
        client = self.socket(source, version)
        if source_port:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            client.bind(("", source_port))
        client.connect((str(far.address(destination, version)), port))
        return client, far.accept(destination, port, version)

    def dial(self, source, destination, port, timeout=PATIENCE, version=None):
        """What connect() comes to, whether or not anything listens."""
        with self.socket(source, version) as client:
            client.settimeout(timeout)
            try:
                client.connect((str(self.address(destination, version)), port))
            except ConnectionRefusedError:
                return "refused"
            except TimeoutError:
                return "silent"
            except (ConnectionResetError, ConnectionAbortedError):  # it was allowed just before a denial took effect
                return "cut"
            return "connected"

    def works(self, source=CLIENT, destination=SERVER, port=8080, version=None):
        client, server = self.connect(source, destination, port, version)
        with client, server:
            return talks(client, server)

    def is_refused(self, source=CLIENT, destination=SERVER, port=8080, version=None):
        self.listen(destination, port, version)
        return self.dial(source, destination, port, version=version) == "refused"

    def is_silent(self, source=CLIENT, destination=SERVER, port=8080, version=None):
        self.listen(destination, port, version)
        return self.dial(source, destination, port, SILENCE, version) == "silent"

    def tunnels(self, source, destination):
        """How many the first pod has dialled to the second, and still has."""
        wanted = f"dst [{self.address(destination)}] and fwmark = {Mark.PROXY:#x}"
        return len(self.run(source, "ss", "-Htn", "state", "established", wanted).splitlines())

    def tap(self, node="node-b"):
        return self.resources.enter_context(closing(Tap(self.lab, node)))

    def command(self, target, *command):
        return [sys.executable, "-P", "-m", "watchword", "lab", "exec", "--name", self.lab.name, target, "--", *command]

    def watchword(self, *arguments):
        command = [sys.executable, "-P", "-m", "watchword", "lab", "--name", self.lab.name, *arguments]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout

    def run(self, target, *command, stdin=""):
        result = subprocess.run(
            self.command(target, *command), input=stdin, text=True, capture_output=True, env=PROGRAMS
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def sysctl(self, target, name, value):
        self.run(target, "sh", "-c", f"echo {value} >/proc/sys/net/{name}")

    def logs(self, event=None, **fields):
        nodes = [node.ref.name for node in self.cluster.every(Node)]
        if event in (None, "connection") and "level" not in fields:
            self._have_outcomes_logged()
        whole_lines = (line for node in nodes for line in self.lab.log_path(node).read_text().split("\n")[:-1])
        lines = sorted(map(json.loads, whole_lines), key=lambda line: line["time"])
        return [each for each in lines if event in (None, each["event"]) and fields.items() <= each.items()]

    def _have_outcomes_logged(self):
        """A relay reports its connections a moment after they open, or at once if its agent is asked for its status."""
        for directory in self.lab.describe().agent_directories.values():
            with suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
                sock.settimeout(PATIENCE)
                sock.connect(f"{directory}/agent.sock")
                if state_of(peer_of(sock).pid) != "T":
                    sock.sendall(b'{"command": "status"}\n')
                    sock.recv(1)

    def roots(self):
        return to_pem(x509.load_pem_x509_certificates(Path(self.lab.describe().authority).read_bytes()))

    def agent_directory(self, node):
        return Path(self.lab.describe().agent_directories[node])

    def status(self, node):
        return Call(self.agent_directory(node), Status()).wait()

    @contextmanager
    def agent_kept_ignorant(self, node):
        """Like a watch that lags: the lab's news stops at a stand-in socket, until the function given is called."""
        directory, pid = self.agent_directory(node), self.agent_pid(node)
        real, aside = directory / "agent.sock", directory / "aside.sock"

        class Nod(socketserver.StreamRequestHandler):
            def handle(self):
                self.rfile.readline()
                with suppress(BrokenPipeError):
                    self.wfile.write(b"{}\n")

        real.rename(aside)
        with socketserver.UnixStreamServer(str(real), Nod) as stand_in:
            threading.Thread(target=stand_in.serve_forever, args=(0.02,)).start()
            try:
                yield lambda: os.kill(pid, signal.SIGHUP)
            finally:
                stand_in.shutdown()
                aside.replace(real)

    def relay_pids(self, node):
        """Of every relay process that is running on the node."""
        pids = set()
        for path in worker_sockets(self.agent_directory(node)):
            with suppress(OSError), connect(path) as sock:
                pids.add(peer_of(sock).pid)
        return pids

    def proxy_pids(self):
        """Of the agents and relays of both nodes."""
        return [pid for node in ("node-a", "node-b") for pid in (self.agent_pid(node), *self.relay_pids(node))]

    def agent_pid(self, node):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(str(self.agent_directory(node) / "agent.sock"))
            return peer_of(sock).pid


@contextmanager
def sites():
    """Starts labs. Afterwards every agent must still be alive and ready, with only JSON and no surprise in its log."""
    started = []
    with ExitStack() as stack:

        def start(
            *,
            domain="cluster.local",
            bridged=False,
            certificate_seconds=3600,
            observing=False,
            relays=(),
            arguments=(),
            datapath=None,
        ):
            by_node = dict(zip(("node-a", "node-b"), relays, strict=False))
            datapath = Datapath(datapath or (Datapath.BRIDGE if bridged else DATAPATH))
            options = LabOptions(domain, certificate_seconds, False, observing, by_node, arguments, datapath=datapath)
            site = Site(stack.enter_context(Lab.temporary(options)))
            stack.enter_context(site.resources)
            started.append(site)
            return site

        yield start
        for site in (site for site in started if site.is_up):
            site.assert_sound()
