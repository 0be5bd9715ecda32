"""Compiles one variant into a Cubin."""

from typing import Any, NamedTuple

from ..cubin import Argument, Cubin
from ..errors import CompileError, UsageError
from ..variant import Variant
from . import diagnostics, elf, probe
from .extras import Extras
from .job import Project, write_job
from .process import Limits, run_worker
from .toolchain import Toolchain
from .worker.snapshot import Reading


class Build(NamedTuple):
    cubin: Cubin  # still without its keys: see `keys.with_keys`
    readings: dict[str, Reading]


def compile_variant(
    variant: Variant, project: Project, toolchain: Toolchain, limits: Limits
) -> Build:
    """Compile in a worker process, and raise CompileError if that fails."""
    try:
        result, readings = _run(variant, project, toolchain, limits)
    except CompileError as error:
        raise CompileError(f"cannot compile {variant}: {error}", error.log) from None
    log = diagnostics.without_timings(result["log"])
    if "cubin" not in result:
        failure = diagnostics.Failure(variant, project, toolchain, log, result.get("archs", []))
        where = variant.template.path or "its source text"
        raise CompileError(f"cannot compile {variant} from {where}:\n{failure}", log)
    try:
        return Build(_describe(variant, toolchain, result, log), readings)
    except ValueError as error:
        raise CompileError(f"cannot compile {variant}: {error}", log) from None


def _run(
    variant: Variant, project: Project, toolchain: Toolchain, limits: Limits
) -> tuple[dict[str, Any], dict[str, Reading]]:
    """Run NVRTC, and again for as long as its errors ask for further extras."""
    extras = Extras()
    readings: dict[str, Reading] = {}  # of every run, since each decides the next
    while True:
        result = run_worker(write_job(variant, project, toolchain, extras), limits)
        if result["unreadable"]:
            raise UsageError(result["unreadable"])
        for label, reading in result["readings"].items():
            reading = reading and tuple(reading)
            if readings.setdefault(label, reading) != reading:
                readings[label] = ("saved between two runs", label)  # which no file matches
        more = extras if "cubin" in result else extras.after(result["log"], toolchain)
        if more == extras:
            return result, readings
        extras = more


def _describe(variant: Variant, toolchain: Toolchain, result: dict[str, Any], log: str) -> Cubin:
    data = bytes.fromhex(result["cubin"])
    symbol, answer = result["names"]
    try:
        layout = elf.parameter_layout(data, symbol)
    except ValueError as error:
        raise ValueError(f"it defines no kernel {variant.entry}: {error}") from None
    if elf.needs_linking(data):
        raise ValueError("its options give an object that needs linking, which cannot be launched")
    types = probe.read_types(answer)
    constants = dict(zip(variant.constants, probe.read_constants(answer), strict=True))
    for name in constants.keys() & {"block", "smem"}:
        if constants[name] % 1:
            raise ValueError(f"the constant {name} is {constants[name]}, and no whole number")
        constants[name] = int(constants[name])
    return Cubin(
        name=variant.template.name,
        params=variant.params,
        arch=variant.arch,
        key="",
        request="",
        recipe=variant.recipe,
        toolchain=toolchain.description,
        entry=variant.entry,
        symbol=symbol,
        defines=variant.defines,
        options=list(variant.template.options),
        files={},
        computed_includes={},
        signature=[Argument(*type_, *place) for type_, place in zip(types, layout, strict=True)],
        constants=constants,
        **diagnostics.resources(log, symbol),
        log=log,
        data=data,
        origin="compiled",
        search={},
    )
