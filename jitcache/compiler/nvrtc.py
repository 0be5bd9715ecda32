"""Compiles one variant into a Cubin."""

import re
from typing import Any, NamedTuple

from ..cubin import Cubin
from ..errors import CompileError, UsageError, printable
from ..variant import Variant
from . import description, diagnostics, linker, variables
from .extras import Extras
from .job import Project, Unit, write_job
from .options import EXTERN_VARIABLE
from .process import Limits, run_worker
from .toolchain import Toolchain
from .worker.snapshot import Reading

Result = dict[str, Any]
"""A worker's reply. It has a "cubin" only if the job succeeded."""


class Build(NamedTuple):
    cubin: Cubin  # still without its keys: see `keys.with_keys`
    readings: dict[str, Reading]
    ptx: str = ""


def compile_variant(
    variant: Variant, project: Project, toolchain: Toolchain, limits: Limits
) -> Build:
    """Compile in worker processes, and raise CompileError if that fails."""
    compiler, main = _Compiler(variant, project, toolchain, limits), description.main_unit(variant)
    result = compiler.module(main) if variant.template.is_module else compiler.compile(main)
    try:
        cubin = description.describe(variant, toolchain, result)
    except ValueError as error:
        raise CompileError(f"cannot compile {variant}: {error}", result["log"]) from None
    return Build(cubin, compiler.readings, result["ptx"])


class _Compiler:
    """The runs of NVRTC and of the linker that one variant takes."""

    def __init__(
        self, variant: Variant, project: Project, toolchain: Toolchain, limits: Limits
    ) -> None:
        self._variant, self._project = variant, project
        self._toolchain, self._limits = toolchain, limits
        self._extras: dict[str, Extras] = {}  # by a source's label
        self.readings: dict[str, Reading] = {}  # of every run, since each decides the next

    def compile(self, unit: Unit) -> Result:
        result = self._try(unit)
        if "cubin" in result:
            return result
        variant, log = self._variant, result["log"]
        archs = result.get("archs", [])
        failure = diagnostics.Failure(variant, self._project, self._toolchain, log, archs)
        where = variant.template.path or "its source text"
        raise CompileError(f"cannot compile {variant} from {where}:\n{failure}", log)

    def module(self, main: Unit) -> Result:
        """Like `compile`. It also links, and gives the answers about "variables" by their names."""
        linked = self._project.linked
        sources = [main, *(Unit(label) for label in linked if label.endswith(linker.SOURCE))]
        sources = [
            it._replace(options=["-rdc=true" if linked else EXTERN_VARIABLE]) for it in sources
        ]
        results = {unit.label: self.compile(unit) for unit in sources}
        answers: dict[str, str] = {}
        for unit in sources:
            answers |= self._ask_about_variables(unit, bytes.fromhex(results[unit.label]["cubin"]))
        whole = results[main.label] | {"variables": answers}
        if not linked:
            return whole

        whole["ptx"] = "\n".join(it["ptx"] for it in results.values())
        if linker.uses_lto(self._variant.template):
            as_ir = (unit._replace(options=["-rdc=true", "-dlto"]) for unit in sources)
            results = {unit.label: self.compile(unit) for unit in as_ir}
        inputs = {
            it: results[it]["cubin"] if it in results else None for it in (main.label, *linked)
        }
        joined = self._link(inputs)
        log = "".join(it["log"] for it in (*results.values(), joined))
        return whole | {"cubin": joined["cubin"], "log": log}

    def _ask_about_variables(self, unit: Unit, cubin: bytes) -> dict[str, str]:
        """Only a compile tells which variables there are, so their types take another run."""
        if not (asked := variables.questions(cubin)):
            return {}
        quick = ["--fdevice-syntax-only"] if self._toolchain.version >= (12, 9) else []
        again = Unit(unit.label, [*asked.values()], [*unit.options, *quick], variables.TRAITS)
        return dict(zip(asked, self._try(again).get("names", ()), strict=False))

    def _link(self, inputs: dict[str, str | None]) -> Result:
        folders = self._project.folders
        result = self._run(linker.write_job(self._variant, folders, inputs, self._toolchain))
        # For some errors, such as a symbol that is defined twice, nvJitLink only prints a line.
        log = result["printed"] + result["log"]
        if "cubin" in result and not re.search(r"(?m)^(error|fatal)\b", log):
            return result
        message = diagnostics.link_failure(log, folders)
        raise CompileError(printable(f"cannot link {self._variant}:\n{message}"), log)

    def _try(self, unit: Unit) -> Result:
        """Run NVRTC, and again for as long as its errors ask for further extras."""
        while True:
            extras = self._extras.get(unit.label, Extras())
            job = write_job(self._variant, unit, self._project, self._toolchain, extras)
            result = self._run(job)
            more = extras if "cubin" in result else extras.after(result["log"], self._toolchain)
            if more == extras:
                return result
            self._extras[unit.label] = more

    def _run(self, job: dict[str, Any]) -> Result:
        try:
            result = run_worker(job, self._limits)
        except CompileError as error:
            raise CompileError(f"cannot compile {self._variant}: {error}", error.log) from None
        if result["unreadable"]:
            raise UsageError(result["unreadable"])
        for label, reading in result["readings"].items():
            reading = reading and tuple(reading)
            if self.readings.setdefault(label, reading) != reading:
                self.readings[label] = ("saved between two runs", label)  # which no file matches
        return result | {"log": diagnostics.without_timings(result["log"])}
