"""`jitcache ls` and `jitcache show`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..compiler.disassembly import disassemble
from ..cubin import Cubin, Variable
from ..errors import CacheMiss, Error, UsageError, did_you_mean
from ..settings import expand_home
from .options import Archs, Bundles, Filter, Name, Params, open_tiers, select
from .output import JsonFlag, finish, labelled, pairs, print_json, say, table
from .timings import problem_text, timings_table, winner_text

_EM_CUDA = (190).to_bytes(2, "little")  # the machine in an ELF header


def ls(
    name: Name = None,
    arch: Archs = None,
    param: Params = None,
    bundle: Bundles = None,
    as_json: JsonFlag = False,
) -> None:
    """List the variants and the autotuned winners in the cache and the bundles."""
    cubins = select(bundle, Filter.parse(name, arch, param))
    if as_json:
        print_json([_facts(cubin) for cubin in cubins])
        return
    heading = ("key", "name", "parameters", "arch", "registers", "spills", "bytes", "in")
    rows = [
        (it.key[:12], it.name, pairs(it.params), it.arch, *_figures(it), it.origin)
        for it in cubins
        if not it.tuning
    ]
    winners = [
        (it.key[:12], it.name, problem_text(it.tuning), winner_text(it.tuning), it.origin)
        for it in cubins
        if it.tuning
    ]
    tables = [table([heading, *rows], right=range(4, 7))] if rows else []
    if winners:
        tables.append(table([("key", "name", "problem", "winner", "in"), *winners], range(0)))
    say("\n\n".join(tables) or "no variants")


def _figures(cubin: Cubin) -> tuple[str, ...]:
    return str(cubin.registers), str(cubin.spill_bytes), str(len(cubin.data))


def show(
    which: Annotated[str, typer.Argument(help="A kernel's name, or the start of a key.")],
    arch: Archs = None,
    param: Params = None,
    bundle: Bundles = None,
    extract: Annotated[Path | None, typer.Option(help="Write the cubin to this file.")] = None,
    ptx: Annotated[bool, typer.Option("--ptx", help="Print its PTX.")] = False,
    sass: Annotated[bool, typer.Option("--sass", help="Print its machine code.")] = False,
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
        _extract(_only(cubins), Path(expand_home(extract)))
    code = {"ptx": _ptx(_only(cubins))} if ptx else {}
    code |= {"sass": disassemble(_only(cubins).data)} if sass else {}
    text = "\n\n".join(code.values() or (labelled(_summary(cubin)) for cubin in cubins))
    finish([_facts(cubin) | code for cubin in cubins], text, as_json)


def _only(cubins: list[Cubin]) -> Cubin:
    if (count := len({cubin.key for cubin in cubins})) > 1:
        raise UsageError(f"{count} variants match: pick one by its key, or by --arch and --param")
    return cubins[0]


def _ptx(cubin: Cubin) -> str:
    disk = open_tiers(()).disk
    if text := disk.ptx(cubin):
        return text
    raise CacheMiss(
        f"only the cache that compiled a variant has its PTX, and {disk.folder} did not: "
        "build it with an empty JITCACHE_DIR and no remote, or use --sass"
    )


def _extract(cubin: Cubin, path: Path) -> None:
    try:
        if path.is_file() and not _holds_a_cubin(path):
            raise UsageError(
                f"{path} is no cubin, and is left as it is: remove it, or name another"
            )
        path.write_bytes(cubin.data)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _holds_a_cubin(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(20)
    return not start or (start.startswith(b"\x7fELF") and start[18:] == _EM_CUDA)


def _facts(cubin: Cubin) -> dict[str, Any]:
    facts = {name: it for name, it in cubin._asdict().items() if it is not None or name == "search"}
    facts["bytes"] = len(facts.pop("data"))
    facts["signature"] = [argument._asdict() for argument in cubin.signature]
    return facts


def _signature(kernel: Cubin) -> str:
    return f"{kernel.entry}({', '.join(argument.type for argument in kernel.signature)})"


def _variable(name: str, variable: Variable) -> str:
    if not variable["element"]:
        return f"{name}, of {variable['size']} bytes"
    length = f"[{variable['length']}]" if variable["length"] else ""
    return f"{'const ' * variable['const']}{variable['element']} {name}{length}"


def _summary(cubin: Cubin) -> dict[str, str]:
    variables = cubin.module["variables"] if cubin.module else {}
    return {
        "name": cubin.name,
        "key": cubin.key,
        "parameters": pairs(cubin.params),
        "arch": cubin.arch,
        "signature": "\n".join(map(_signature, cubin.kernels.values())),
        "variables": "\n".join(map(_variable, variables, variables.values())),
        "defines": pairs(cubin.defines),
        "options": " ".join(cubin.options),
        "constants": pairs(cubin.constants),
        "registers": str(cubin.registers),
        "spills": f"{cubin.spill_bytes} bytes, in a stack frame of {cubin.stack_bytes}",
        "shared memory": f"{cubin.shared_bytes} bytes static",
        "files": " ".join(cubin.files),
        "toolchain": cubin.toolchain,
        "cubin": f"{len(cubin.data)} bytes, in {cubin.origin}",
        "winner for": problem_text(cubin.tuning) if cubin.tuning else "",
        "timings": timings_table(cubin.tuning) if cubin.tuning else "",
        "log": cubin.log,
    }
