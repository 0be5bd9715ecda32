"""Runs nvJitLink. It is handed every input as bytes, and opens no file."""

import ctypes
from typing import Any

from .snapshot import Snapshot

_THIN_ARCHIVE = b"!<thin>"


def link(snapshot: Snapshot, job: dict[str, Any]) -> dict[str, Any]:
    """Each input is a label, an nvJitLinkInputType, and its code unless that is the file itself."""
    library, handle = ctypes.CDLL(job["library"]), ctypes.c_void_p()

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvJitLinkGet{kind}Size")(handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"nvJitLinkGet{kind}")(handle, buffer)
        return buffer.raw[: size.value]

    def log(kind: str) -> str:
        return output(kind).rstrip(b"\0").decode(errors="replace")

    options = (ctypes.c_char_p * len(job["options"]))(*map(str.encode, job["options"]))
    if library.nvJitLinkCreate(ctypes.byref(handle), len(options), options):
        return {"log": f"error: the linker does not take {' '.join(job['options'])}"}
    for label, kind, code in job["inputs"]:
        file = None if code else snapshot.get(label)
        data = file.content if file else bytes.fromhex(code or "")
        if data.startswith(_THIN_ARCHIVE):
            return {"log": f"error: /{label} is a thin archive: link the objects that it names"}
        name = label.rpartition("/")[2].encode(errors="replace")
        if not data or library.nvJitLinkAddData(
            handle, kind, data, ctypes.c_size_t(len(data)), name
        ):
            return {"log": f"error: the linker cannot use /{label}\n{log('ErrorLog')}"}
    if library.nvJitLinkComplete(handle) or log("ErrorLog").count("error"):
        return {"log": log("ErrorLog")}
    return {"log": log("InfoLog"), "cubin": output("LinkedCubin").hex()}
