"""A real resolver whose records a test can change, and the outside server that they lead to."""

import re
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from bench import dnsmasq, outside, programs
from tests.lab.site import eventually

PORT = 8080


class Dnsmasq:
    def __init__(self, process, hosts, log):
        self._process, self._hosts, self._log = process, hosts, log
        self._records = {}
        self._unused = {4: outside.NETWORK.hosts(), 6: outside.NETWORK_6.hosts()}
        self._wait_for_reading(1)

    def move(self, name, count=1, versions=(4,)):
        """Give a name new addresses in place of those that it had, and return them."""
        self._records[name] = [str(next(self._unused[version])) for version in versions for _ in range(count)]
        self._hosts.write_text("".join(f"{at} {host}\n" for host, every in self._records.items() for at in every))
        readings = self._readings()
        self._process.send_signal(signal.SIGHUP)
        self._wait_for_reading(readings + 1)
        return self._records[name]

    @contextmanager
    def questions(self):
        """After the block, the list has the name and protocol of each question for an IPv4 address in it."""
        start, asked = len(self._log.read_text()), []
        yield asked
        for pid, name in re.findall(r"dnsmasq\[(\d+)\]: query\[A\] (\S+)", self._log.read_text()[start:]):
            asked.append((name, "UDP" if int(pid) == self._process.pid else "TCP"))  # it forks for each connection

    def _readings(self):
        assert self._process.poll() is None, self._log.read_text()
        return self._log.read_text().count(f"read {self._hosts}")

    def _wait_for_reading(self, number):
        eventually(lambda: self._readings() >= number)


@contextmanager
def resolver(on_host, *options):
    """`on_host` is the start of a command that runs there. Every answer has a TTL of one second."""
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("a") as log:
        hosts = Path(directory, "hosts")
        hosts.touch()
        command = dnsmasq.command(f"--addn-hosts={hosts}", "--local-ttl=1", "--log-queries", *options)
        libraries = f"LD_LIBRARY_PATH={programs.environment()['LD_LIBRARY_PATH']}"
        with subprocess.Popen([*on_host, "env", libraries, *command], stderr=log) as process:
            try:
                yield Dnsmasq(process, hosts, Path(log.name))
            finally:
                process.kill()


def greet_everyone(site, host):
    """Send a byte on each connection to any of the host's addresses, until the site's resources are closed."""
    listener = site.listen(host, PORT)
    listener.settimeout(None)
    site.resources.callback(listener.shutdown, socket.SHUT_RDWR)

    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection, suppress(ConnectionError):
                    connection.sendall(b"!")

    threading.Thread(target=serve, daemon=True).start()
