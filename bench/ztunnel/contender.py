"""Starting ztunnel on both nodes."""

import re
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from bench.errors import BenchError
from bench.layouts import NODES, TRUST_DOMAIN
from bench.proxies import AES_128_GCM, AES_256_GCM, Proxies
from bench.testbed import Testbed
from bench.ztunnel import zds
from bench.ztunnel.ca import CertificateService
from bench.ztunnel.workloads import configuration, workloads
from identity.authority import CertificateAuthority

_TIMEOUT = 10
CAPTURE_RULES = Path(__file__).with_name("capture.nft")
# Packets with the rules' REPLY_MARK stay in the pod, although they are addressed to the client.
REPLY_ROUTE = "ip rule add fwmark 0x111/0xfff lookup 100 && ip route add local default dev lo table 100"


def version(binary: Path) -> str:
    """How the binary describes its build. Raises if it is not ztunnel, or is a debug build."""
    try:
        said = subprocess.run([binary, "version"], capture_output=True, text=True, errors="replace", timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BenchError(f"{binary} could not be run: {error}") from None
    build = dict(re.findall(r'(\w+):"([^"]*)"', said.stdout))
    if not {"Version", "BuildProfile"} <= build.keys():
        raise BenchError(f"{binary} does not give its version as ztunnel does")
    if build["BuildProfile"] == "debug":
        raise BenchError(f"{binary} is a debug build, and a fair comparison needs an optimised one")
    details = (build[key] for key in ("BuildProfile", "CryptoProvider") if key in build)
    return f"{build['Version']} ({', '.join(details)})"


def capture_pods(testbed: Testbed) -> None:
    for pod in testbed.pods:
        testbed.run(pod, ["sh", "-c", f'nft --file "$0" && {REPLY_ROUTE}', str(CAPTURE_RULES)])


def settings(node: str, zds_path: Path, xds_file: Path, ca_address: str, trust_file: Path) -> dict[str, str]:
    """The environment variables of a node's ztunnel."""
    return {
        "LD_LIBRARY_PATH": "",  # not the libraries that were fetched for the other programs
        "NODE_NAME": node,
        "PROXY_MODE": "shared",
        "INPOD_UDS": str(zds_path),
        "XDS_ADDRESS": "",
        "LOCAL_XDS_PATH": str(xds_file),
        "CA_ADDRESS": ca_address,
        "CA_ROOT_CA": str(trust_file),
        "ISTIO_META_DNS_CAPTURE": "false",  # a lab has no resolver, and no load looks up a name
    }


@contextmanager
def ztunnels(binary: Path, testbed: Testbed, *, cold: bool) -> Iterator[Proxies]:
    """They keep their default settings, whether cold or warm."""
    certificates = CertificateService(CertificateAuthority.generate(TRUST_DOMAIN), testbed.directory)
    with ExitStack() as stack:
        pids = tuple(stack.enter_context(_ztunnel(binary, testbed, node, certificates)) for node in NODES)
        yield Proxies(testbed, testbed.host, pids, testbed.tunnels_accepted, cipher_suites=(AES_128_GCM, AES_256_GCM))


@contextmanager
def _ztunnel(binary: Path, testbed: Testbed, node: str, certificates: CertificateService) -> Iterator[int]:
    """Yields the process's id once it serves the node's pods."""
    xds_file, zds_path = testbed.directory / f"{node}.yaml", testbed.directory / f"{node}.sock"
    xds_file.write_text(configuration(testbed.with_service))
    with ExitStack() as stack:
        listener = stack.enter_context(zds.listen(zds_path, _TIMEOUT))
        on_node = testbed.lab_of(node).open_socket(node, socket.AF_INET, socket.SOCK_STREAM)
        ca_address = stack.enter_context(certificates.serving(on_node))
        variables = settings(node, zds_path, xds_file, ca_address, certificates.trust_file)
        command = [str(binary)]
        process = stack.enter_context(testbed.serving(node, command, [], variables))
        try:
            _hand_over_pods(stack.enter_context(listener.accept()[0]), testbed, node)
        except (BenchError, OSError) as error:
            raise BenchError(f"ztunnel did not start: {error}\n{testbed.log_path(node, command).read_text()}") from None
        yield process.pid


def _hand_over_pods(connection: socket.socket, testbed: Testbed, node: str) -> None:
    connection.settimeout(_TIMEOUT)
    zds.await_hello(connection)
    for workload in workloads(testbed.with_service):
        if workload.node == node:
            with closing(testbed.open_namespace(workload.uid)) as namespace:
                zds.add_workload(connection, workload, namespace.path)
    zds.end_snapshot(connection)
