"""How commands print and exit."""

import json
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer
from rich.console import Console

from ..errors import Error, UsageError

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]

FAILED, WRONG_USE = 1, 2


def console(*, stderr: bool = False) -> Console:
    """Return a console that prints text as it is, and never folds lines for a pipe."""
    terminal = Console(stderr=stderr).is_terminal
    width = None if terminal else 10_000
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_error(error: Error) -> None:
    typer.echo(f"error: {error}", err=True)


def with_exit_codes(command: Callable[..., None]) -> Callable[..., None]:
    """Turn jitcache's errors into a message and an exit code."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except Error as error:
            print_error(error)
            raise typer.Exit(WRONG_USE if isinstance(error, UsageError) else FAILED) from None

    return run
