"""Compiles one variant into a Cubin."""

import os
from typing import Any

from ..cubin import Argument, Cubin
from ..dtypes import find_dtype
from ..errors import CompileError
from ..variant import Variant, digest
from . import diagnostics, probe
from .elf import parameter_layout
from .mirror import mirrored
from .process import Limits, run_worker
from .sources import Sources
from .std_headers import STD_HEADERS
from .toolchain import Toolchain

_REVISION = 1  # raise it when a change here makes the same job give another cubin or description
_OWN_HEADERS = digest(_REVISION, probe.PROBE_SOURCE, sorted(STD_HEADERS.items()))
_PRELUDE = "jitcache_prelude.h"
_SINCE_12_9 = (
    "--no-cache",  # or NVRTC calls cuInit
    "--frandom-seed=0",  # or internal symbols are named after the process id
)


def request_key(variant: Variant, sources: Sources) -> str:
    """The digest of all that is asked for, whichever compiler builds it."""
    return digest(variant.recipe, sources.digest)


def build_key(request: str, toolchain: Toolchain) -> str:
    """The digest of a request as this toolchain builds it."""
    return digest(request, toolchain.description, _OWN_HEADERS)


def compile_variant(
    variant: Variant, sources: Sources, toolchain: Toolchain, limits: Limits
) -> Cubin:
    """Compile in a worker process, and raise CompileError if that fails."""
    try:
        result, headers_read = _run(_job(variant, sources, toolchain), sources, toolchain, limits)
    except CompileError as error:
        raise CompileError(f"cannot compile {variant}: {error}", error.log) from None
    log = diagnostics.without_timings(result["log"])
    if "cubin" not in result:
        explanation = diagnostics.explain_failure(variant, toolchain, log, result["archs"])
        where = variant.template.path or "its source text"
        raise CompileError(f"cannot compile {variant} from {where}:\n{explanation}", log)

    data = bytes.fromhex(result["cubin"])
    symbol, answer = result["names"]
    try:
        layout = parameter_layout(data, symbol)
    except ValueError as error:
        message = f"cannot compile {variant}: it defines no kernel {variant.entry}: {error}"
        raise CompileError(message, log) from None
    types = probe.read_types(answer)
    computed = sources.computed_includes(headers_read)
    request = request_key(variant, sources)
    key = build_key(request, toolchain)
    return Cubin(
        name=variant.template.name,
        params=variant.params,
        arch=variant.arch,
        key=digest(key, sorted(computed.items())) if computed else key,
        request=request,
        recipe=variant.recipe,
        toolchain=toolchain.description,
        entry=variant.entry,
        symbol=symbol,
        defines=variant.defines,
        options=list(variant.template.options),
        files=sources.files,
        computed_includes=computed,
        signature=[Argument(*type_, *place) for type_, place in zip(types, layout, strict=True)],
        constants=dict(zip(variant.constants, probe.read_constants(answer), strict=True)),
        **diagnostics.resources(log, symbol),
        log=log,
        data=data,
        origin="compiled",
    )


def _run(
    job: dict[str, Any], sources: Sources, toolchain: Toolchain, limits: Limits
) -> tuple[dict[str, Any], list[str]]:
    """Return the worker's result, and the project's headers that it read."""
    home = sources.home or os.path.dirname(toolchain.library)  # a folder that holds no header
    own = tuple(folder + os.sep for folder in toolchain.include_dirs)
    copies = sources.cleaned_headers()
    try:
        with mirrored(home, sources.folders(), copies) as cwd:
            result, printed = run_worker(job, cwd, limits)
    except OSError as error:
        raise CompileError(f"its headers could not be copied to be cleaned: {error}") from None
    read = [path for path in printed.splitlines() if not path.startswith(own)]
    seen = sources.extended(read)
    if seen.cleaned_headers().keys() - copies.keys():  # a macro names one
        return _run(job, seen, toolchain, limits)
    return result, read


def _job(variant: Variant, sources: Sources, toolchain: Toolchain) -> dict[str, Any]:
    project_dirs = [os.path.relpath(root, sources.home) for root in sources.roots]
    options = [
        f"--gpu-architecture={variant.arch}",
        f"--pre-include={_PRELUDE}",
        *(f"-I{folder}" for folder in (*project_dirs, *toolchain.include_dirs)),
        "--device-as-default-execution-space",  # for <cuda.h>, and helpers with no __device__
        "--ptxas-options=-v",
        *("-Xcudafe", "-H"),  # lists the headers read, on stderr
        *(_SINCE_12_9 if toolchain.version >= (12, 9) else ()),
        *variant.template.options,
    ]
    return {
        "library": toolchain.library,
        "source": sources.content.decode(errors="surrogateescape") + "\n",
        "filename": sources.filename,
        "headers": {**STD_HEADERS, _PRELUDE: _prelude(variant)},
        "options": options,
        "expressions": [variant.entry, probe.question(variant.entry, variant.constants.values())],
    }


def _prelude(variant: Variant) -> str:
    """Return what precedes the source: the probe, the parameters' headers and the defines."""
    dtypes = map(find_dtype, variant.params.values())
    headers = sorted({dtype.header for dtype in dtypes if dtype and dtype.header})
    # Reserved names configure CUDA's headers. Other defines follow them, where they break nothing.
    early: list[str] = []
    late: list[str] = []
    for name, value in variant.defines.items():
        (early if name.startswith(("_", "CUDA_")) else late).append(f"#define {name} {value}")
    includes = (f"#include <{header}>" for header in headers)
    return "\n".join([probe.PROBE_SOURCE, *early, *includes, *late, ""])
