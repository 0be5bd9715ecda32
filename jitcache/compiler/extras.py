"""Gives a source what nvcc would have given it unasked, once a failed compile shows the need.

Declaring it all in every compile would cost each a second, and would clash with sources written for
NVRTC, which define such names themselves.
"""

import re
from typing import NamedTuple

from .std_headers import FREE_IN_STD, FREE_NAMES, STD_HEADERS
from .toolchain import Toolchain

MISSING_HEADER = re.compile(r'(?:could not|cannot) open source file "([^"]+)"')

_UNDEFINED = re.compile(r'identifier "(\w+)" is undefined|the global scope has no "(\w+)"')
_NOT_IN_STD = re.compile(
    r'namespace "std" has no member|followed by "::" must be a class.*\n.*std::'
)
_NOT_SPECIALISED = re.compile(r'"(?:\w+::)*(\w+)<.*" cannot be specialized in the current scope')
_NO_STREAMS = re.compile(r"error.*\n.*std::(basic_)?[io]stream")
_HOST_FUNCTION = "marked as a __host__ function"

# Under NVRTC, CUTLASS declares FP_NAN and its like in a way that works only before <cmath>.
_CUTLASS_FLOATS = "cutlass/floating_point_nvrtc.h"
_CUTLASS_FLOATS_CLASH = re.compile(rf"{_CUTLASS_FLOATS}\(\d+\): error: expected an identifier")


class Extras(NamedTuple):
    headers: tuple[str, ...] = ()  # to include before the source
    folders: tuple[str, ...] = ()  # of packages, to search last

    def after(self, log: str, toolchain: Toolchain) -> "Extras":
        """Return these extras, and those that would mend the log's errors."""
        names = {plain or scoped for plain, scoped in _UNDEFINED.findall(log)}
        headers = [
            header
            for pattern, header in FREE_NAMES.items()
            if any(re.fullmatch(pattern, name) for name in names)
        ]
        headers += FREE_IN_STD if _NOT_IN_STD.search(log) else ()
        headers += ["iosfwd"] if _NO_STREAMS.search(log) else []
        specialised = (f"jitcache/{name}.h" for name in _NOT_SPECIALISED.findall(log))
        headers += (header for header in specialised if header in STD_HEADERS)
        headers += ["jitcache/host_as_device.h"] if _HOST_FUNCTION in log else []

        folders = []
        for missing in MISSING_HEADER.findall(log):
            if missing.startswith("curand"):
                folders.append("<curand>")
            elif toolchain.header_wheels:
                folders.append("<cu13>")
        first = [_CUTLASS_FLOATS] if _CUTLASS_FLOATS_CLASH.search(log) else []
        return Extras(
            tuple(dict.fromkeys([*first, *self.headers, *headers])),
            tuple(dict.fromkeys([*self.folders, *folders])),
        )
