"""Finds an NVRTC library and the headers of the same release, without loading anything."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from ..errors import ToolchainError, UsageError

MAJORS = (12, 13)  # in order of preference

_INSTALL = {12: "pip install '.[cu12]'", 13: "pip install '.[cu13]'"}

# The wheels that hold headers, and their include folders under site-packages/nvidia.
_HEADER_WHEELS = {
    12: {
        "nvidia_cuda_runtime_cu12": "cuda_runtime/include",
        "nvidia_cuda_cccl_cu12": "cuda_cccl/include",
        "nvidia_cuda_nvcc_cu12": "cuda_nvcc/include",
    },
    13: {
        "nvidia_cuda_runtime": "cu13/include",
        "nvidia_cuda_cccl": "cu13/include/cccl",
        "nvidia_cuda_crt": "cu13/include",
    },
}
_LIBRARY_WHEEL = {
    12: ("nvidia_cuda_nvrtc_cu12", "cuda_nvrtc/lib"),
    13: ("nvidia_cuda_nvrtc", "cu13/lib"),
}
_LINKER_WHEEL = {
    12: ("nvidia_nvjitlink_cu12", "nvjitlink/lib"),
    13: ("nvidia_nvjitlink", "cu13/lib"),
}


@dataclass(frozen=True)
class Toolchain:
    library: str
    version: tuple[int, int]
    include_dirs: tuple[str, ...]
    description: str
    """Names the exact build of the library and of each set of headers; part of every disk key."""
    header_wheels: tuple[str, ...] = ()  # their dist-info folders, where other wheels share theirs
    linker: str | None = None  # nvJitLink, for a module that is linked

    @cached_property
    def own_entries(self) -> dict[str, list[str] | None]:
        """For each include folder, the entries that `description` vouches for; None for all.

        CUDA 13's wheels install into one folder, so that cuRAND's headers lie among the runtime's.
        """
        listed = [
            f"{os.path.dirname(wheel)}/{line.partition(',')[0]}"
            for wheel in self.header_wheels
            for line in Path(wheel, "RECORD").read_text().splitlines()
        ]
        inside = {
            folder: [it[len(folder) + 1 :] for it in listed if it.startswith(f"{folder}/")]
            for folder in self.include_dirs
        }
        return {
            folder: sorted({path.partition("/")[0] for path in paths}) or None
            for folder, paths in inside.items()
        }


@cache
def find_toolchain(major: int | None = None) -> Toolchain:
    """Return NVRTC of this major version, or the preferred one that is installed.

    pip's wheels come first. A system toolkit supplies NVRTC where no wheel does, and headers that
    the wheels lack only if it is of the same release.
    """
    if major is not None and major not in MAJORS:
        raise UsageError(f"there is no support for NVRTC {major}; choose 12 or 13")
    majors = MAJORS if major is None else (major,)
    for find in (_from_wheels, _from_toolkit):
        for candidate in majors:
            if toolchain := find(candidate):
                return toolchain
    raise ToolchainError(
        f"NVRTC {' or '.join(map(str, majors))} is not installed; "
        f"run {_INSTALL[majors[0]]} in a checkout of jitcache"
    )


@cache
def with_linker(toolchain: Toolchain) -> Toolchain:
    """Add an nvJitLink that can read this NVRTC's output. Its version then enters every key."""
    major, minor = toolchain.version
    for library, version, build in _linkers(major):
        if version >= toolchain.version and os.path.exists(library):
            description = f"{toolchain.description}, nvJitLink {build}"
            return replace(toolchain, linker=library, description=description)
    wheel = _LINKER_WHEEL[major][0].replace("_", "-")
    raise ToolchainError(
        f"link= needs nvJitLink {major}.{minor} or a later {major}.x; "
        f"run pip install '{wheel}>={major}.{minor},<{major + 1}'"
    )


def _linkers(major: int) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Yield each library that may be there, its release, and what names its exact build."""
    filename, (wheel, folder) = f"libnvJitLink.so.{major}", _LINKER_WHEEL[major]
    if installed := _installed_wheels().get(wheel):
        build, root = installed
        yield str(root / folder / filename), tuple(map(int, build.split(".")[:2])), build
    for root, release in _toolkits():
        for library in (root / name / filename for name in ("lib64", "lib")):
            if library.exists():
                build = library.resolve().name.removeprefix("libnvJitLink.so.")
                yield str(library), release, f"{build} ({library.stat().st_size} bytes)"


def _installed_wheels() -> dict[str, tuple[str, Path]]:
    """Map NVIDIA's wheels to their versions and `nvidia` folders; importlib.metadata is slower."""
    wheels: dict[str, tuple[str, Path]] = {}
    for folder in sys.path:
        try:
            names = os.listdir(folder or ".")
        except OSError:
            continue
        for name in names:
            if name.startswith("nvidia_") and name.endswith(".dist-info"):
                wheel, _, version = name.removesuffix(".dist-info").partition("-")
                wheels.setdefault(wheel, (version, Path(folder, "nvidia").absolute()))
    return wheels


def _from_wheels(major: int) -> Toolchain | None:
    wheels = _installed_wheels()
    wheel, folder = _LIBRARY_WHEEL[major]
    if wheel not in wheels:
        return None
    build, root = wheels[wheel]
    library = root / folder / f"libnvrtc.so.{major}"
    if not library.exists():
        return None
    version = (major, int(build.split(".")[1]))

    folders, parts, records = [], [], []
    for wheel, folder in _HEADER_WHEELS[major].items():
        if wheel in wheels:
            header_build, root = wheels[wheel]
            folders.append(root / folder)
            parts.append(f"{wheel.split('_')[2]} {header_build}")
            records.append(root.parent / f"{wheel}-{header_build}.dist-info")
    if len(parts) < len(_HEADER_WHEELS[major]):
        toolkit = next((root for root, release in _toolkits() if release == version), None)
        if toolkit:
            folders += _toolkit_headers(toolkit)
            parts.append(_toolkit_build(toolkit))
    description = f"NVRTC {build} ({', '.join(parts) or 'no headers'})"
    headers = tuple(dict.fromkeys(map(str, folders)))
    shared = tuple(str(it) for it in records if major >= 13 and (it / "RECORD").exists())
    return Toolchain(str(library), version, headers, description, shared)


def _from_toolkit(major: int) -> Toolchain | None:
    for root, version in _toolkits():
        for library in (root / name / f"libnvrtc.so.{major}" for name in ("lib64", "lib")):
            if version[0] == major and library.exists():
                build = library.resolve().name.removeprefix("libnvrtc.so.")
                description = f"NVRTC {build} ({library.stat().st_size} bytes, "
                description += f"{_toolkit_build(root)})"
                headers = tuple(map(str, _toolkit_headers(root)))
                return Toolchain(str(library), version, headers, description)
    return None


def _toolkits() -> Iterator[tuple[Path, tuple[int, int]]]:
    """Yield the system's CUDA toolkits and their releases."""
    nvcc = shutil.which("nvcc")
    beside_nvcc = Path(nvcc).resolve().parent.parent if nvcc else None
    named = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"))
    for root in (Path(root) for root in (*named, beside_nvcc, "/usr/local/cuda") if root):
        if release := _macro(root / "include/cuda_runtime_api.h", "CUDART_VERSION"):
            yield root.absolute(), (release // 1000, release % 1000 // 10)


def _toolkit_headers(root: Path) -> list[Path]:
    return [folder for folder in (root / "include", root / "include/cccl") if folder.is_dir()]


def _toolkit_build(root: Path) -> str:
    release = _macro(root / "include/cuda_runtime_api.h", "CUDART_VERSION")
    cccl = _macro(_toolkit_headers(root)[-1] / "cuda/std/__cccl/version.h", "CCCL_VERSION")
    return f"toolkit {release}, toolkit cccl {cccl}"


def _macro(header: Path, name: str) -> int | None:
    try:
        match = re.search(rf"#define {name}\s+(\d+)".encode(), header.read_bytes())
    except OSError:
        return None
    return int(match[1]) if match else None
