"""`watchword relay`."""

import os
from pathlib import Path

import click

from proxy.links.process import PROGRAM, socket_prefix
from watchword.cli import options
from watchword.errors import WatchwordError


@click.command()
@click.option("--name", type=options.name, required=True, help="A name that no other relay on this node has.")
@click.option(
    "--threads",
    type=click.IntRange(1, 10),
    metavar="N",
    help="How many threads carry connections. By default there is one for every two processors, up to four.",
)
@options.run_directory
def relay(name: str, threads: int | None, run_dir: Path) -> None:
    """Carry a node's connections, so that they outlive its agent.

    The Helm chart runs this in a container beside each agent, which finds it by --relay-name. An agent without that
    flag starts a relay by itself. After SIGTERM, the relay exits once it has neither an agent nor a connection.

    \b
    Example:
      watchword relay --name first
    """
    try:
        os.execv(PROGRAM, (PROGRAM, socket_prefix(run_dir, name), *([str(threads)] if threads else [])))
    except OSError as error:
        raise WatchwordError(
            f"the relay cannot be run ({error}). Install Watchword again where cargo is on the PATH"
        ) from None
