"""How commands print and exit."""

import gc
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Annotated, Any

import typer

from ..errors import Error, UsageError, printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]

FAILED, WRONG_USE = 1, 2

_OBJECTS_BETWEEN_COLLECTIONS = 10**6  # at Python's 700, a third of a long listing goes to them


def say(text: str, *, stderr: bool = False) -> None:
    """Print text that may come from a source or a log, whatever the terminal's encoding."""
    stream = sys.stderr if stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)
    stream.flush()


def print_json(value: object) -> None:
    say(json.dumps(value, indent=2))


def finish(facts: object, text: str, as_json: bool, *, failed: bool = False) -> None:
    """Print a command's result in the form asked for, and exit with 1 if its job failed."""
    if as_json:
        print_json(facts)
    else:
        say(text)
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


def table(rows: Sequence[Sequence[str]], right: range) -> str:
    """Lay out columns; those in `right` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'<>'[i in right]}{width}}}" for i, width in enumerate(widths))
    return "\n".join(line.format(*row).rstrip() for row in rows)


def print_error(error: object) -> None:
    say(f"error: {error}", stderr=True)


def with_exit_codes(command: Callable[..., None]) -> Callable[..., None]:
    """Turn jitcache's errors, and the machine's refusals, into a message and an exit code."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        thresholds = gc.get_threshold()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        try:
            command(**arguments)
        except Error as error:
            print_error(error)
            raise typer.Exit(WRONG_USE if isinstance(error, UsageError) else FAILED) from None
        except BrokenPipeError:  # as after `| head`, which typer ends quietly
            raise
        except (OSError, MemoryError) as error:
            print_error(str(error) or "there is not enough memory")
            raise typer.Exit(FAILED) from None
        finally:
            gc.set_threshold(*thresholds)

    return run
