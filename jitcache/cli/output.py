"""How commands print and exit."""

import json
from collections.abc import Callable, Mapping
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


def finish(facts: object, text: str, as_json: bool, *, failed: bool = False) -> None:
    """Print a command's result in the form asked for, and exit with 1 if its job failed."""
    if as_json:
        print_json(facts)
    else:
        typer.echo(text)
    if failed:
        raise typer.Exit(FAILED)


def pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def labelled(rows: Mapping[str, str]) -> str:
    """Lay out two columns, without the rows that are empty."""
    width = max(map(len, rows)) + 2
    indent = "\n" + " " * width
    return "\n".join(
        label.ljust(width) + indent.join(text.splitlines()) for label, text in rows.items() if text
    )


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
