"""The real binary, called as a runtime calls it, against a server in the agent's place."""

import json
import os
import shutil
import socket
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec
import pytest

from proxy.limits import PARTING_TIMEOUT
from watchword.agent.protocol import Add, Request

ROOT = Path(__file__).parents[3]
POD = {"namespace": "shop", "name": "db", "uid": "u-1"}
ENVIRONMENT = {
    "CNI_CONTAINERID": "c-1",
    "CNI_NETNS": "/var/run/netns/cni-1",
    "CNI_IFNAME": "eth0",
    "CNI_ARGS": "K8S_POD_UID=u-1;IgnoreUnknown=1;K8S_POD_NAME=db;K8S_POD_NAMESPACE=shop",
}
RESULT = {
    "cniVersion": "1.0.0",
    "interfaces": [{"name": "cni0"}, {"name": "veth1"}, {"name": "eth0", "sandbox": "/x"}, {"name": "bwp1"}],
    "ips": [{"address": "10.244.1.3/24", "gateway": "10.244.1.1", "interface": 2}, {"address": "fd00::3/64"}],
    "routes": [{"dst": "0.0.0.0/0"}],
    "unheardOf": [1.5, None],
}
TIMEOUT = 30


@pytest.fixture(scope="session")
def binary():
    cargo = shutil.which("cargo") or shutil.which("cargo", path=Path.home() / ".cargo/bin")
    if not cargo:
        pytest.skip("cargo is not installed")
    manifest = ROOT / "watchword/cni/plugin/Cargo.toml"
    options = ["--quiet", "--release", "--locked", "--manifest-path", manifest, "--target-dir", ROOT / "build/cargo"]
    subprocess.run([cargo, "rustc", *options, "--", "-C", "target-feature=+crt-static"], check=True)
    return ROOT / "build/cargo/release/watchword-cni"


@pytest.fixture
def socket_path():
    with tempfile.TemporaryDirectory() as directory:  # pytest's own can be too long for a socket's address
        yield Path(directory, "agent.sock")


@pytest.fixture
def listener(socket_path):
    """Bound but not listening, which is how a dead agent's socket looks."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(socket_path))
        listener.settimeout(TIMEOUT)
        yield listener


@pytest.fixture
def agent(listener):
    listener.listen()
    return listener


@pytest.fixture
def start(binary, socket_path):
    started = []

    def start(command, config=None, text=None, **environment):
        usual = {"cniVersion": "1.0.0", "type": "watchword-cni", "socket": str(socket_path), "prevResult": RESULT}
        with tempfile.TemporaryFile() as stdin:
            stdin.write(json.dumps(usual | (config or {})).encode() if text is None else text)
            stdin.seek(0)
            environment = ENVIRONMENT | {"CNI_COMMAND": command} | environment
            started.append(subprocess.Popen([binary], stdin=stdin, stdout=subprocess.PIPE, env=environment))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def finish(process):
    output, _ = process.communicate(timeout=TIMEOUT)
    return process.returncode, json.loads(output) if output else None


def answer(agent, reply=b"{}\n"):
    connection, _ = agent.accept()
    with connection, connection.makefile("rb") as lines:
        request = json.loads(lines.readline())
        connection.sendall(reply)
    return request


def test_the_binary_needs_no_loader(binary):
    elf = binary.read_bytes()
    (offset,), (size, count) = struct.unpack_from("Q", elf, 32), struct.unpack_from("HH", elf, 54)
    interpreter = 3
    assert interpreter not in {struct.unpack_from("I", elf, offset + size * index)[0] for index in range(count)}


@pytest.mark.parametrize("version", ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"])
def test_add_tells_the_agent_and_passes_the_result_on(start, agent, version):
    plugin = start("ADD", {"cniVersion": version})
    assert msgspec.convert(answer(agent), Request) == Add(
        sandbox="c-1",
        netns="/var/run/netns/cni-1",
        addresses=("10.244.1.3", "fd00::3"),
        gateways=("10.244.1.1",),
        **POD,
    )
    assert finish(plugin) == (0, RESULT)


def test_a_namespace_that_is_given_by_its_process_is_sent_with_its_inode(start, agent):
    path = Path(f"/proc/{os.getpid()}/ns/net")
    start("ADD", CNI_NETNS=str(path))
    assert msgspec.convert(answer(agent), Request).netns_inode == path.stat().st_ino


def test_what_is_not_known_is_sent_empty(start, agent):
    result = {"interfaces": [{"name": "cali1"}], "ips": [{"address": "10.0.0.2/32"}]}
    start("ADD", {"prevResult": result}, CNI_ARGS="K8S_POD_NAMESPACE=shop;K8S_POD_NAME=db")
    request = answer(agent)
    assert (request["uid"], request["gateways"]) == ("", [])


@pytest.mark.parametrize("command", ["ADD", "CHECK"])
def test_the_agents_refusal_reaches_the_runtime(start, agent, command):
    plugin = start(command)
    answer(agent, b'{"error": "no room"}\n')
    assert finish(plugin) == (1, {"cniVersion": "1.0.0", "code": 100, "msg": "the Watchword agent says: no room"})


def test_a_garbled_reply_is_not_success(start, agent):
    plugin = start("ADD")
    answer(agent, b"ok\n")
    status, error = finish(plugin)
    assert (status, error["code"]) == (1, 6)


@pytest.mark.parametrize("last_words", [b"", b"{}"])
def test_add_asks_again_if_the_agent_dies_before_its_reply_is_whole(start, agent, last_words):
    plugin = start("ADD")
    assert answer(agent, last_words) == answer(agent)
    assert finish(plugin) == (0, RESULT)


def test_add_waits_for_an_absent_agent_and_delete_for_one_that_hangs_and_both_give_up(start, listener, socket_path):
    """They share a test so that they share the wait."""
    began = time.monotonic()
    hanging = socket.socket(socket.AF_UNIX)
    hanging.bind(str(socket_path.with_name("hanging.sock")))
    hanging.listen(0)
    # One fills the backlog, and the other blocks in connect().
    deletes = [start("DEL", {"socket": hanging.getsockname()}) for _ in range(2)]
    lucky = start("ADD")
    absent = socket_path.with_name("absent.sock")
    unlucky = start("ADD", {"socket": str(absent)})
    with pytest.raises(subprocess.TimeoutExpired):
        lucky.wait(0.5)
    listener.listen()
    answer(listener)
    assert finish(lucky) == (0, RESULT)
    status, error = finish(unlucky)
    assert (status, error["code"]) == (1, 11)
    assert str(absent) in error["msg"]
    assert time.monotonic() - began >= 10
    with hanging:
        assert [plugin.wait(8) for plugin in deletes] == [0, 0]
    assert time.monotonic() - began > PARTING_TIMEOUT + 1  # an agent may take that long over a pod's last bytes


def test_a_sandbox_that_is_no_pod_needs_no_agent(start):
    assert finish(start("ADD", CNI_ARGS="IgnoreUnknown=1")) == (0, RESULT)
    assert finish(start("CHECK", CNI_ARGS="")) == (0, None)


def test_a_stray_byte_does_not_hide_a_pod(start, agent):
    start("ADD", CNI_ARGS=ENVIRONMENT["CNI_ARGS"] + os.fsdecode(b";OTHER=\xff"))
    assert answer(agent)["name"] == "db"


def test_check_asks_the_agent(start, agent):
    plugin = start("CHECK")
    assert answer(agent) == {"command": "check", **POD}
    assert finish(plugin) == (0, None)


def test_delete_tells_the_agent_and_ignores_its_answer(start, agent):
    plugin = start("DEL", {"prevResult": None}, CNI_NETNS="", CNI_ARGS="")
    assert answer(agent, b'{"error": "no"}\n') == {"command": "delete", "sandbox": "c-1"}
    assert finish(plugin) == (0, None)


def test_delete_succeeds_with_no_agent_or_configuration(start):
    assert finish(start("DEL")) == (0, None)
    assert finish(start("DEL", text=b"{")) == (0, None)


def test_an_absent_agent_does_not_make_the_node_unready(start):
    assert finish(start("STATUS", {"cniVersion": "1.1.0"})) == (0, None)


def test_garbage_collection_succeeds(start):
    assert finish(start("GC", {"cniVersion": "1.1.0", "cni.dev/valid-attachments": []})) == (0, None)


@pytest.mark.parametrize(("text", "version"), [(b'{"cniVersion": "0.4.0"}', "0.4.0"), (b"", "1.1.0")])
def test_version(start, text, version):
    supported = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]
    assert finish(start("VERSION", text=text)) == (0, {"cniVersion": version, "supportedVersions": supported})


@pytest.mark.parametrize(
    ("command", "arguments", "code", "mention"),
    [
        ("ADD", {"config": {"cniVersion": "0.2.0"}}, 1, "0.2.0"),
        ("ADD", {"config": {"cniVersion": "2.0.0"}}, 1, "2.0.0"),
        ("CHECK", {"config": {"cniVersion": "0.3.1"}}, 1, "0.4.0"),
        ("STATUS", {}, 1, "1.1.0"),
        ("GC", {}, 1, "1.1.0"),
        ("", {}, 4, "CNI_COMMAND"),
        ("DANCE", {}, 4, "CNI_COMMAND"),
        ("ADD", {"CNI_CONTAINERID": ""}, 4, "CNI_CONTAINERID"),
        ("ADD", {"CNI_NETNS": ""}, 4, "CNI_NETNS"),
        ("ADD", {"CNI_ARGS": "K8S_POD_NAME=db"}, 4, "CNI_ARGS"),
        ("ADD", {"text": b"{"}, 6, "malformed"),
        ("ADD", {"config": {"prevResult": {"ips": [{"address": "nowhere"}]}}}, 6, "nowhere"),
        ("ADD", {"config": {"prevResult": None}}, 7, "prevResult"),
        ("ADD", {"config": {"socket": None}}, 7, "socket"),
    ],
)
def test_a_bad_call_gets_the_specifications_code(start, command, arguments, code, mention):
    status, error = finish(start(command, **arguments))
    assert (status, error["code"]) == (1, code)
    assert mention in error["msg"]
