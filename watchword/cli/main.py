"""The `watchword` command."""

import importlib
import keyword
from typing import Any

import click

from watchword.errors import WatchwordError, printable
from watchword.system.linux import is_linux, require_linux

_COMMANDS = (
    "check",
    "explain",
    "verify",
    "matrix",
    "diff",
    "flows",
    "suggest",
    "import",
    "preflight",
    "status",
    "quarantine",
    "lab",
    "ca",
    "agent",
    "relay",
    "sidecar",
    "issuer",
    "bundle-server",
    "cleanup",
    "completion",
)
_LINUX_ONLY = ("lab", "agent", "relay", "sidecar", "issuer", "bundle-server", "cleanup")


class _Commands(click.Group):
    """Imports a command's module only when it is needed, so that no command loads another's libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        if cmd_name in _LINUX_ONLY and not is_linux():
            return _unavailable(cmd_name)
        name = f"{cmd_name}_" if keyword.iskeyword(cmd_name) else cmd_name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f"watchword.cli.{name}"), name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except WatchwordError as error:
            for line in error.lines():
                click.echo(printable(line), err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            ctx.exit(130)  # click would exit with 1, which our commands use for a denial


def _unavailable(name: str) -> click.Command:
    """A placeholder for a Linux-only command on another system, so that --help can still list it."""
    return click.Command(
        name,
        callback=lambda **_: require_linux(name),
        params=[click.Argument(["arguments"], nargs=-1)],
        help="Needs Linux.",
        add_help_option=False,
        context_settings={"ignore_unknown_options": True},
    )


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="watchword")
def main() -> None:
    """An identity-aware L4 mesh proxy for Kubernetes.

    Watchword gives each pod an identity, encrypts TCP between pods with mTLS, and enforces who may talk to whom. Run
    `watchword COMMAND --help` to learn about a command.

    The exit status is 0 if all is well, 1 for a denial, a mismatch or another finding, and 2 for bad input. It
    is 3 if the answer depends on something that you may not read.

    \b
    Examples:
      watchword check policies/
      watchword explain -f examples/shop shop/api shop/db 5432
      watchword verify --live examples/shop
    """
