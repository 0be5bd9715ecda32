"""`jitcache ls` and `jitcache show`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from .. import settings
from ..cubin import Cubin
from ..errors import CacheMiss
from ..store.bundle import Bundle
from ..store.disk import DiskStore
from .output import JsonFlag, console, print_json

BundleOption = Annotated[
    list[Path] | None,
    typer.Option("--bundle", help="Read this bundle, not JITCACHE_BUNDLE and the cache."),
]


def ls(bundle: BundleOption = None, as_json: JsonFlag = False) -> None:
    """List the variants in the cache and the bundles."""
    cubins = _load(bundle)
    if as_json:
        print_json([_facts(cubin) for cubin in cubins])
        return
    table = Table("key", "name", "parameters", "arch", box=None)
    for heading in ("registers", "spills", "bytes"):
        table.add_column(heading, justify="right")
    table.add_column("in")
    for cubin in cubins:
        figures = map(str, (cubin.registers, cubin.spill_bytes, len(cubin.data)))
        params = _pairs(cubin.params)
        table.add_row(cubin.key[:12], cubin.name, params, cubin.arch, *figures, cubin.origin)
    console().print(table if cubins else "no variants")


def show(
    which: Annotated[str, typer.Argument(help="A kernel's name, or the start of a key.")],
    bundle: BundleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show variants in full: parameters, signature, resources and toolchain."""
    stored = _load(bundle)
    cubins = [cubin for cubin in stored if cubin.name == which]
    cubins = cubins or [cubin for cubin in stored if cubin.key.startswith(which)]
    if not cubins:
        raise CacheMiss(f"no variant has the name or key {which!r}; `jitcache ls` lists them")
    if as_json:
        print_json([_facts(cubin) for cubin in cubins])
        return
    for cubin in cubins:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold")
        table.add_column(overflow="fold")
        for label, text in _summary(cubin).items():
            table.add_row(label, text)
        console().print(table, "")


def _load(bundles: list[Path] | None) -> list[Cubin]:
    cubins = [cubin for path in settings.bundle_paths(bundles or None) for cubin in Bundle(path)]
    if not bundles:
        cubins += DiskStore(settings.cache_dir(None))
    return sorted(cubins, key=lambda cubin: (cubin.name, _pairs(cubin.params), cubin.arch))


def _pairs(values: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def _facts(cubin: Cubin) -> dict[str, Any]:
    facts = cubin._asdict()
    facts["bytes"] = len(facts.pop("data"))
    facts["signature"] = [argument._asdict() for argument in cubin.signature]
    return facts


def _summary(cubin: Cubin) -> dict[str, str]:
    rows = {
        "name": cubin.name,
        "key": cubin.key,
        "parameters": _pairs(cubin.params),
        "arch": cubin.arch,
        "signature": f"{cubin.entry}({', '.join(argument.type for argument in cubin.signature)})",
        "defines": _pairs(cubin.defines),
        "options": " ".join(cubin.options),
        "constants": _pairs(cubin.constants),
        "registers": str(cubin.registers),
        "spills": f"{cubin.spill_bytes} bytes, in a stack frame of {cubin.stack_bytes}",
        "shared memory": f"{cubin.shared_bytes} bytes static",
        "files": " ".join(cubin.files),
        "toolchain": cubin.toolchain,
        "cubin": f"{len(cubin.data)} bytes, in {cubin.origin}",
    }
    return {label: text for label, text in rows.items() if text}
