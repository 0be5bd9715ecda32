"""One compile or link: a JSON job on stdin, a JSON result on stdout."""

import ctypes
import json
import os
import resource
import signal
import sys
from collections.abc import Iterable
from typing import Any

from .link import link
from .seal import seal
from .snapshot import Snapshot

_PR_SET_PDEATHSIG = 1


def _strings(texts: Iterable[str]) -> Any:
    encoded = [text.encode(errors="surrogateescape") for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def _load(library: str) -> ctypes.CDLL:
    folder = os.path.dirname(library)
    for name in os.listdir(folder):
        if name.startswith("libnvrtc-builtins.so."):  # NVRTC opens it by bare name
            ctypes.CDLL(os.path.join(folder, name))
    return ctypes.CDLL(library)


def _supported_archs(nvrtc: ctypes.CDLL) -> list[int]:
    count = ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    archs = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(archs)
    return list(archs)


def _run(job: dict[str, Any]) -> dict[str, Any]:
    snapshot = Snapshot(job["tree"])
    result = link(snapshot, job) if "inputs" in job else _compile_sealed(snapshot, job)
    return {"log": "", **result, "readings": snapshot.readings, "unreadable": snapshot.unreadable}


def _compile_sealed(snapshot: Snapshot, job: dict[str, Any]) -> dict[str, Any]:
    if not (source := snapshot.get(job["filename"].removeprefix("/"))):
        return {}
    if b"\0" in source.content:  # NVRTC would take it for the end
        return {"log": f"{job['filename']}: error: it holds a NUL byte; save it as UTF-8"}
    nvrtc = _load(job["library"])
    seal(nvrtc, snapshot)
    return _compile(nvrtc, source.content + b"\n" + job["epilogue"].encode(), job)


def _compile(nvrtc: ctypes.CDLL, source: bytes, job: dict[str, Any]) -> dict[str, Any]:
    program = ctypes.c_void_p()

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    def lowered(expression: bytes) -> str:
        name = ctypes.c_char_p()
        nvrtc.nvrtcGetLoweredName(program, expression, ctypes.byref(name))
        return (name.value or b"").decode()

    filename = os.fsencode(job["filename"])
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, filename, 0, None, None)
    expressions = list(_strings(job["expressions"]))
    for expression in expressions:
        nvrtc.nvrtcAddNameExpression(program, expression)
    status = nvrtc.nvrtcCompileProgram(program, len(job["options"]), _strings(job["options"]))

    result: dict[str, Any] = {"log": output("ProgramLog").rstrip(b"\0").decode(errors="replace")}
    if status == 0:
        code = output("LTOIR" if "-dlto" in job["options"] else "CUBIN")
        ptx = output("PTX").rstrip(b"\0").decode(errors="replace")
        return {**result, "cubin": code.hex(), "ptx": ptx, "names": [*map(lowered, expressions)]}
    return {**result, "archs": _supported_archs(nvrtc)}


def _limit(kind: int, most: int) -> None:
    limits = (limit for limit in resource.getrlimit(kind) if limit != resource.RLIM_INFINITY)
    resource.setrlimit(kind, (min([most, *limits]),) * 2)


def _die(failure: Any) -> None:
    """ctypes passes over an exception in a callback, and NVRTC would go on with a wrong answer."""
    print(f"{failure.exc_type.__name__}: {failure.exc_value}", file=sys.stderr, flush=True)
    os._exit(1)


def main() -> None:
    sys.unraisablehook = _die
    parent, memory = map(int, sys.argv[1:])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # never outlive the caller
    if os.getppid() != parent:
        return
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for NVRTC
    _limit(resource.RLIMIT_DATA, memory)
    _limit(resource.RLIMIT_CORE, 0)
    job = json.loads(sys.stdin.readline())  # not to the end: the caller's forks hold the pipe too
    reply = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever NVRTC prints stays out of the reply
    with reply:
        reply.write(json.dumps(_run(job)))
    os._exit(0)  # NVRTC's destructors are slow
