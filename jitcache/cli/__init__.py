"""The `jitcache` command."""

import typer

from .doctor import doctor
from .inspect import ls, show
from .output import with_exit_codes
from .prebuild import merge, prebuild
from .upkeep import prune, stats, verify
from .why import why

app = typer.Typer(
    help="Prebuild CUDA kernels without a GPU, and inspect caches and bundles.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (prebuild, merge, ls, show, why, verify, stats, prune, doctor):
    app.command()(with_exit_codes(command))
