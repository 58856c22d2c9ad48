"""Builds the native relay: into a wheel as hatchling's hook, and in place when it is run.

Without cargo or Linux, a wheel has only the Python relay. Otherwise a failed build is an error and no silent step down,
unless WATCHWORD_RELAY=python says to leave the native one out. With CARGO_BUILD_TARGET, a wheel is for that target.
"""

import filecmp
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# What cargo builds, by its place in the package: the extension module, and the relay process.
_PRODUCTS = {"proxy/relay/_native.abi3.so": "librelay.so", "proxy/relay/watchword-relay": "watchword-relay"}
_MANIFEST = "proxy/relay/crate/Cargo.toml"


def compile_relay(root: Path) -> dict[str, Path]:
    """Returns each built file, by its place in the package."""
    target = Path(os.environ.get("CARGO_TARGET_DIR", root / "build/cargo")).absolute()
    command = ["cargo", "build", "--quiet", "--release", "--locked", "--features=python"]
    # The stable ABI needs no interpreter to build against, so one build serves every Python.
    settings = {"CARGO_TARGET_DIR": str(target), "PYO3_NO_PYTHON": "1"}
    if subprocess.run([*command, "--manifest-path", root / _MANIFEST], env=os.environ | settings).returncode:
        raise SystemExit(
            "The native relay did not build. It needs Rust 1.85 and a C compiler."
            " To do without it, set WATCHWORD_RELAY=python."
        )
    folder = target / os.environ.get("CARGO_BUILD_TARGET", "") / "release"
    return {place: folder / name for place, name in _PRODUCTS.items()}


def wheel_platform() -> str:
    machine = os.environ.get("CARGO_BUILD_TARGET", "").partition("-")[0]
    return f"linux_{machine}" if machine else sysconfig.get_platform().replace("-", "_")


def build_in_place(root: Path) -> None:
    for place, built in compile_relay(root).items():
        copy = root / place
        if not (copy.exists() and filecmp.cmp(built, copy, shallow=False)):
            copy.unlink(missing_ok=True)  # a running process may have it mapped
            shutil.copy(built, copy)


class RelayHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux" or os.environ.get("WATCHWORD_RELAY") == "python" or not shutil.which("cargo"):
            self.app.display_warning("Building without the native relay. The agent will run the slow Python one.")
        elif version == "editable":
            build_in_place(Path(self.root))
        else:
            build_data["force_include"] |= {
                str(built): place for place, built in compile_relay(Path(self.root)).items()
            }
            build_data["pure_python"] = False
            build_data["tag"] = f"cp311-abi3-{wheel_platform()}"


if __name__ == "__main__":
    build_in_place(Path(__file__).parent.parent)
