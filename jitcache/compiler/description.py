"""What a compile is asked about a variant, and the Cubin that its answers make."""

from collections.abc import Iterator
from typing import Any

from ..cubin import Argument, Cubin, ModuleInfo, StructInfo
from ..variant import Variant
from . import diagnostics, elf, linker, probe, variables
from .job import Unit
from .toolchain import Toolchain

_FIGURES = ("registers", "stack_bytes", "spill_bytes", "shared_bytes")


def main_unit(variant: Variant) -> Unit:
    """`describe` reads the answers in the order of these questions."""
    template, expressions = variant.template, []
    for entry in map(variant.fill, template.entries) if template.is_module else [variant.entry]:
        expressions += [entry, probe.question(entry, variant.constants.values())]
    for struct in template.structs:
        name = variant.fill(struct.name)
        fields = (f"decltype(+(({name}*)0)->{path})" for path in struct.pointers)
        expressions += map(probe.type_question, [name, *fields])
    checks = [f'#line 1 "{diagnostics.STRUCTS}"\n{it.assertions}' for it in template.structs]
    return Unit(template.filename, expressions, epilogue=variant.fill("".join(checks)))


def describe(variant: Variant, toolchain: Toolchain, result: dict[str, Any]) -> Cubin:
    """Raises ValueError for a cubin that cannot be launched."""
    template, data, log = variant.template, bytes.fromhex(result["cubin"]), result["log"]
    answers = iter(result["names"])
    entries = {it: _entry(variant, it, data, log, answers) for it in template.entries}
    if elf.needs_linking(data):
        raise ValueError("its options give an object that needs linking, which cannot be launched")
    if template.is_module:
        module = ModuleInfo(
            entries=entries, variables=variables.describe(data, result["variables"])
        )
        largest = {name: max(it[name] for it in entries.values()) for name in _FIGURES}
        own = {"entry": variant.entry, "symbol": "", "signature": [], "module": module, **largest}
    else:
        own = entries[template.entry]
    return Cubin(
        name=template.name,
        params=variant.params,
        arch=variant.arch,
        key="",
        request="",
        recipe=variant.recipe,
        toolchain=toolchain.description,
        defines=variant.defines,
        options=list(template.options),
        files={},
        computed_includes={},
        constants=_constants(variant, result["names"][1]),
        log=log,
        data=data,
        origin="compiled",
        search={},
        structs=_structs(variant, answers) or None,
        **own,
    )


def _entry(
    variant: Variant, written: str, data: bytes, log: str, answers: Iterator[str]
) -> dict[str, Any]:
    entry, symbol, types = variant.fill(written), next(answers), probe.read_types(next(answers))
    try:
        layout = elf.parameter_layout(data, symbol)
    except ValueError as error:
        raise ValueError(f"it defines no kernel {entry}: {error}") from None
    signature = [Argument(*type_, *place) for type_, place in zip(types, layout, strict=True)]
    figures = diagnostics.resources(log, symbol)
    if variant.template.link:
        figures |= linker.resources(log, symbol, variant.arch)
    return {"entry": entry, "symbol": symbol, "signature": signature, **figures}


def _constants(variant: Variant, answer: str) -> dict[str, Any]:
    constants = dict(zip(variant.constants, probe.read_constants(answer), strict=True))
    for name in constants.keys() & {"block", "smem"}:
        if constants[name] % 1:
            raise ValueError(f"the constant {name} is {constants[name]}, and no whole number")
        constants[name] = int(constants[name])
    return constants


def _structs(variant: Variant, answers: Iterator[str]) -> dict[str, StructInfo]:
    structs = {}
    for struct in variant.template.structs:
        [(_, name)] = probe.read_types(next(answers))
        pointers = {path: [*probe.read_types(next(answers))[0]] for path in struct.pointers}
        structs[name] = StructInfo(fields=struct.fields, pointers=pointers)
    return structs
