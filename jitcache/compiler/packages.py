"""Header libraries that are installed as wheels, and that a kernel can name without a path."""

import os
import sys
from functools import cache
from typing import NamedTuple

from ..errors import UsageError, did_you_mean


class Package(NamedTuple):
    wheel: str
    folders: tuple[str, ...]  # keys of `_PLACES`


PACKAGES = {
    "cutlass": Package("nvidia-cutlass", ("<cutlass>", "<cutlass-util>")),
    "curand": Package("nvidia-curand-cu12", ("<curand>",)),
}

# For each folder, a header that it holds, and where under site-packages it may be.
_PLACES = {
    "<cutlass>": ("cutlass/cutlass.h", "cutlass_library/source/include"),
    "<cutlass-util>": ("cutlass/util", "cutlass_library/source/tools/util/include"),
    "<curand>": ("curand_kernel.h", "nvidia/curand/include", "nvidia/cu13/include"),
    "<cu13>": ("cuda_runtime.h", "nvidia/cu13/include"),  # shared by all of CUDA 13's wheels
}
FOLDER_NAMES = tuple(_PLACES)


def checked_package(name: object) -> str:
    if not isinstance(name, str) or name not in PACKAGES:
        hint = did_you_mean(str(name), PACKAGES) or f"; there are {' and '.join(PACKAGES)}"
        raise UsageError(f"include_packages: {name!r} is no known package{hint}")
    return name


def find_folder(name: str) -> str | None:
    """Return the path of a package's folder, or None if it is not installed."""
    try:
        return _installed_folder(name, tuple(sys.path))
    except LookupError:
        return None


@cache
def _installed_folder(name: str, sites: tuple[str, ...]) -> str:
    header, *places = _PLACES[name]
    for folder in (os.path.abspath(os.path.join(site, it)) for it in places for site in sites):
        if os.path.exists(os.path.join(folder, header)):
            return folder
    raise LookupError(name)  # which is not remembered, so that a later install is seen
