"""The `jitcache` command."""

from typing import Annotated

import typer

from ..version import VERSION
from .doctor import doctor
from .inspect import ls, show
from .output import say, with_exit_codes
from .prebuild import merge, prebuild
from .upkeep import prune, stats, verify
from .why import why

app = typer.Typer(
    help="Prebuild CUDA kernels without a GPU, and inspect caches and bundles.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"jitcache {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Take the options that come before a command."""


for command in (prebuild, merge, ls, show, why, verify, stats, prune, doctor):
    app.command()(with_exit_codes(command))
