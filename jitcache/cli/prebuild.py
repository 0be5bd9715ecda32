"""`jitcache prebuild`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.progress import MofNCompleteColumn, Progress

from ..registry import Registry
from ..store.bundle import write_bundle
from .output import FAILED, JsonFlag, console, print_error, print_json


def prebuild(
    manifest: Annotated[Path, typer.Argument(help="A TOML file of kernels and operators.")],
    arch: Annotated[
        list[str] | None, typer.Option(help="Build for this, not the manifest's; may be repeated.")
    ] = None,
    bundle: Annotated[Path | None, typer.Option(help="Write the cubins to this file.")] = None,
    jobs: Annotated[
        int | None, typer.Option("-j", "--jobs", min=1, help="Compiles at once; one per core.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compile every variant of a manifest into the cache, and into a bundle. Needs no GPU."""
    from ..build import prebuild as build  # with pydantic, which the other commands do without
    from ..build.manifest import load_variants

    variants = load_variants(manifest, arch or ())
    registry = Registry(bundles=(), frozen=False)
    stderr = console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=stderr, disable=not stderr.is_terminal) as progress:
        task = progress.add_task("Building", total=len(variants))
        outcome = build.prebuild(variants, registry, jobs, lambda: progress.advance(task))

    for _, error in outcome.failures:
        print_error(error)
    written = bundle if outcome.cubins else None
    if written:
        write_bundle(written, outcome.cubins)

    if as_json:
        failures = [
            {"name": it.template.name, "params": it.params, "arch": it.arch, "error": str(error)}
            for it, error in outcome.failures
        ]
        print_json({**outcome.counts, "bundle": written and str(written), "failures": failures})
    else:
        summary = ", ".join(f"{count} {what}" for what, count in outcome.counts.items())
        typer.echo(summary + (f"; {len(outcome.cubins)} in {written}" if written else ""))
    if outcome.failures:
        raise typer.Exit(FAILED)
