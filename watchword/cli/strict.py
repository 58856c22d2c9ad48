"""The option --strict, which makes a command fail if it has given any warning."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from watchword.cli.output import count, warnings_given


def with_strict(command: Callable[..., None]) -> Callable[..., None]:
    """Add --strict to a command. Its answer is printed all the same.

    The status is 2, since a script may accept 1 as an answer, such as "denied" or "some connections change".
    """

    @click.option("--strict", is_flag=True, help="Exit with status 2 if there is any warning.")
    @wraps(command)
    def run(strict: bool = False, **arguments: Any) -> None:
        status: str | int | None = 0
        try:
            command(**arguments)
        except SystemExit as ending:
            status = ending.code
        if strict and warnings_given() and status != 2:
            click.echo(f"error: --strict does not allow the {count(warnings_given(), 'warning')}", err=True)
            status = 2
        if status:
            sys.exit(status)

    return run
