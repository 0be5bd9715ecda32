"""The process that runs NVRTC once: a JSON job on stdin, a JSON result on stdout.

NVRTC can hang, crash or exit, so it never runs in the caller's process. This file is run by path
and imports the standard library alone, which keeps its start to a few milliseconds.
"""

import ctypes
import json
import os
import resource
import signal
import sys
from collections.abc import Iterable
from typing import Any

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


def _compile(job: dict[str, Any]) -> dict[str, Any]:
    nvrtc = _load(job["library"])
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

    source, filename = _strings([job["source"], job["filename"]])
    headers = job["headers"]
    contents, names = _strings(headers.values()), _strings(headers)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, filename, len(headers), contents, names)
    expressions = list(_strings(job["expressions"]))
    for expression in expressions:
        nvrtc.nvrtcAddNameExpression(program, expression)
    status = nvrtc.nvrtcCompileProgram(program, len(job["options"]), _strings(job["options"]))

    result: dict[str, Any] = {"log": output("ProgramLog").rstrip(b"\0").decode(errors="replace")}
    if status == 0:
        return {**result, "cubin": output("CUBIN").hex(), "names": list(map(lowered, expressions))}
    return {**result, "archs": _supported_archs(nvrtc)}


def _limit(kind: int, most: int) -> None:
    limits = (limit for limit in resource.getrlimit(kind) if limit != resource.RLIM_INFINITY)
    resource.setrlimit(kind, (min([most, *limits]),) * 2)


def main() -> None:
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
        json.dump(_compile(job), reply)
    os._exit(0)  # NVRTC's destructors are slow


if __name__ == "__main__":
    main()
