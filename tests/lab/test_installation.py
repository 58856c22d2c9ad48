"""Installed as a user would, outside the checkout, and run without root."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import manifests as m
from tests.platforms import every_platform

NOBODY = 65534
UNPRIVILEGED = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


def run(*command, stdin="", **options):
    result = subprocess.run(list(map(str, command)), input=stdin, text=True, capture_output=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def succeeds_unprivileged(*command):
    try:
        return subprocess.run(command, cwd="/", capture_output=True, **UNPRIVILEGED).returncode == 0
    except OSError:
        return False


@pytest.fixture
def elsewhere():
    """Unlike pytest's own folders, this one is open to another user."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        shutil.copytree(m.ROOT / "examples/shop", Path(folder, "shop"))
        yield Path(folder)


def build_environment(*, rust, links):
    if rust:  # the crates that this checkout has compiled are not compiled again
        path = f"{os.environ['PATH']}:{Path.home()}/.cargo/bin"
        return os.environ | {"PATH": path, "CARGO_TARGET_DIR": str(m.ROOT / "build/cargo")}
    links.mkdir()
    for program in ("git", "uname"):
        (links / program).symlink_to(shutil.which(program))
    return os.environ | {"PATH": str(links)}


def install(requirement, folder, environment, python=sys.executable):
    run(python, "-m", "venv", "--without-pip", folder / "venv")
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"]
    run(*pip, "install", "--quiet", requirement, env=environment)
    return folder / "venv/bin/watchword"


def wheel(folder, environment):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist", m.ROOT, env=environment)
    return next(folder.glob("dist/*.whl"))


def git_url(*_):
    if not (m.ROOT / ".git").exists():
        pytest.skip("this copy of the source is not a git checkout")
    return f"git+{m.ROOT.as_uri()}"


@every_platform
@pytest.mark.parametrize(
    ("source", "rust", "relay"),
    [(wheel, True, "running the native relay"), (git_url, False, "running the slow Python relay")],
)
def test_an_installed_copy_verifies_live(elsewhere, source, rust, relay):
    environment = build_environment(rust=rust, links=elsewhere / "bin")
    watchword = install(source(elsewhere, environment), elsewhere, environment)
    # A user's own folder of this name must not be taken for the package.
    (elsewhere / "policy").mkdir()
    (elsewhere / "policy/__init__.py").write_text("raise SystemExit('the wrong policy')")
    assert run(watchword, "verify", "--live", "shop", cwd=elsewhere).endswith("with real packets: 0 mismatches\n")
    name = f"--name=test-{os.getpid()}"
    run(watchword, "lab", "up", name, "-f", "shop", cwd=elsewhere)
    try:
        assert relay in run(watchword, "lab", "logs", name, "node-a")
    finally:
        run(watchword, "lab", "down", name)


def test_a_plain_user_can_run_the_lab(elsewhere):
    if not succeeds_unprivileged("unshare", "--user", "--map-root-user", "--net", "true"):
        pytest.skip("this machine does not let plain users make user namespaces")
    is_recent = "import sys; sys.exit(sys.version_info < (3, 11))"
    pythons = [each for each in (sys.executable, "/usr/bin/python3") if succeeds_unprivileged(each, "-c", is_recent)]
    if not pythons:
        pytest.skip("a plain user can run no Python 3.11 here")
    environment = os.environ | {"WATCHWORD_RELAY": "python"}
    program = install(wheel(elsewhere, environment), elsewhere, environment, pythons[0])

    def watchword(*arguments, stdin=""):
        return run(program, *arguments, stdin=stdin, cwd=elsewhere, env={"PATH": "/usr/bin:/bin"}, **UNPRIVILEGED)

    assert watchword("verify", "--live", "shop").endswith("with real packets: 0 mismatches\n")

    # Too much for netlink's default buffer, which only real root can force to be larger.
    rules = [{"from": [{"ipBlock": {"cidr": "203.0.113.9/32"}}], "ports": [{"port": 1000 + n}]} for n in range(600)]
    name = f"--name=test-{os.getpid()}"
    watchword(
        "lab",
        "up",
        name,
        "-f",
        "shop",
        "-f",
        "-",
        stdin=json.dumps(m.network_policy("shop/many", "api", ingress=rules)),
    )
    try:
        assert "dport 1599" in watchword("lab", "exec", name, "node-b", "--", "/usr/sbin/nft", "list", "ruleset")
    finally:
        watchword("lab", "down", name)
