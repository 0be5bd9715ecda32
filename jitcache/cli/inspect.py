"""`jitcache ls` and `jitcache show`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..cubin import Cubin
from ..errors import CacheMiss, Error, UsageError, did_you_mean
from ..settings import expand_home
from .options import Archs, Bundles, Filter, Name, Params, select
from .output import JsonFlag, finish, labelled, pairs, print_json, say, table

_EM_CUDA = (190).to_bytes(2, "little")  # the machine in an ELF header


def ls(
    name: Name = None,
    arch: Archs = None,
    param: Params = None,
    bundle: Bundles = None,
    as_json: JsonFlag = False,
) -> None:
    """List the variants in the cache and the bundles."""
    cubins = select(bundle, Filter.parse(name, arch, param))
    if as_json:
        print_json([_facts(cubin) for cubin in cubins])
        return
    heading = ("key", "name", "parameters", "arch", "registers", "spills", "bytes", "in")
    rows = [
        (it.key[:12], it.name, pairs(it.params), it.arch, *_figures(it), it.origin) for it in cubins
    ]
    say(table([heading, *rows], right=range(4, 7)) if rows else "no variants")


def _figures(cubin: Cubin) -> tuple[str, ...]:
    return str(cubin.registers), str(cubin.spill_bytes), str(len(cubin.data))


def show(
    which: Annotated[str, typer.Argument(help="A kernel's name, or the start of a key.")],
    arch: Archs = None,
    param: Params = None,
    bundle: Bundles = None,
    extract: Annotated[Path | None, typer.Option(help="Write the cubin to this file.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show variants in full: parameters, signature, resources, toolchain and compile log."""
    stored = select(bundle, Filter.parse(None, arch, param))
    cubins = [cubin for cubin in stored if cubin.name == which]
    cubins = cubins or [cubin for cubin in stored if cubin.key.startswith(which)]
    if not cubins:
        hint = did_you_mean(which, {cubin.name for cubin in stored}) or "; `jitcache ls` lists them"
        raise CacheMiss(f"no variant has the name or key {which!r}{hint}")
    if extract:
        _extract(cubins, Path(expand_home(extract)))
    text = "\n\n".join(labelled(_summary(cubin)) for cubin in cubins)
    finish([_facts(cubin) for cubin in cubins], text, as_json)


def _extract(cubins: list[Cubin], path: Path) -> None:
    if (count := len({cubin.key for cubin in cubins})) > 1:
        raise UsageError(f"{count} variants match: pick one by its key, or by --arch and --param")
    try:
        if path.is_file() and not _holds_a_cubin(path):
            raise UsageError(
                f"{path} is no cubin, and is left as it is: remove it, or name another"
            )
        path.write_bytes(cubins[0].data)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _holds_a_cubin(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(20)
    return not start or (start.startswith(b"\x7fELF") and start[18:] == _EM_CUDA)


def _facts(cubin: Cubin) -> dict[str, Any]:
    facts = cubin._asdict()
    facts["bytes"] = len(facts.pop("data"))
    facts["signature"] = [argument._asdict() for argument in cubin.signature]
    return facts


def _summary(cubin: Cubin) -> dict[str, str]:
    return {
        "name": cubin.name,
        "key": cubin.key,
        "parameters": pairs(cubin.params),
        "arch": cubin.arch,
        "signature": f"{cubin.entry}({', '.join(argument.type for argument in cubin.signature)})",
        "defines": pairs(cubin.defines),
        "options": " ".join(cubin.options),
        "constants": pairs(cubin.constants),
        "registers": str(cubin.registers),
        "spills": f"{cubin.spill_bytes} bytes, in a stack frame of {cubin.stack_bytes}",
        "shared memory": f"{cubin.shared_bytes} bytes static",
        "files": " ".join(cubin.files),
        "toolchain": cubin.toolchain,
        "cubin": f"{len(cubin.data)} bytes, in {cubin.origin}",
        "log": cubin.log,
    }
