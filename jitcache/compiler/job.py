"""Writes out all that a worker needs for one run of NVRTC."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..dtypes import find_dtype
from ..errors import UsageError
from ..variant import Variant
from . import packages, probe
from .extras import Extras
from .options import for_nvrtc
from .scan import scan
from .sources import Sources
from .std_headers import REPLACEMENTS, STD_HEADERS
from .toolchain import Toolchain
from .worker.files import SOURCE_FOLDER, shortest_label, split_label
from .worker.snapshot import Tree

STAND_INS, REPLACED = "<std>", "<replaced>"
PRELUDE = f"{STAND_INS}/jitcache/prelude.h"

_SINCE_12_9 = (
    "--no-cache",  # or NVRTC calls cuInit
    "--frandom-seed=0",
)

# Macros that configure the headers which precede a source: NVRTC's own, the dtypes' and the extras.
_CONFIGURING = ("_", "CUDA_", "CCCL_", "LIBCUDACXX_", "NV_", "CUTLASS_", "NDEBUG")


class Unit(NamedTuple):
    """One source, and what to ask of its compile."""

    label: str
    expressions: Sequence[str] = ()
    options: Sequence[str] = ()
    epilogue: str = ""  # C++ that follows the source


class Project(NamedTuple):
    """A kernel's files, for a worker."""

    search_path: list[str]  # the names of the project's folders
    folders: dict[str, str]  # paths by name, packages included
    texts: dict[str, tuple[str, str]]  # as in `Tree`
    linked: Sequence[str] = ()  # the labels of the files that a module is linked with

    @classmethod
    def on_disk(cls, sources: Sources) -> "Project":
        """The worker reads each file as the compiler asks for it."""
        installed = {name: packages.find_folder(name) for name in packages.FOLDER_NAMES}
        for name in sources.template.include_packages:
            if not installed[packages.PACKAGES[name].folders[0]]:
                wheel = packages.PACKAGES[name].wheel
                raise UsageError(f"include_packages names {name}: run pip install {wheel}")
        folders = sources.folders | {name: path for name, path in installed.items() if path}
        for label, path in sources.linked.items():
            if not os.path.isfile(path):
                raise UsageError(f"link names {path}, and there is no such file")
            folders[split_label(label)[0]] = os.path.dirname(path)
        given = [] if sources.text is None else [(sources.filename, sources.text, "text")]
        return cls(
            [*sources.folders], folders, dict(_text(*file) for file in given), [*sources.linked]
        )

    @classmethod
    def packed(cls, sources: Sources) -> "Project":
        """The worker, on another machine, gets the files that the compiler is likely to ask for."""
        return cls([*sources.folders], {}, dict(_text(*header[1:]) for header in scan(sources)))


def _text(label: str, content: bytes, identity: str) -> tuple[str, tuple[str, str]]:
    return shortest_label(label), (content.decode(errors="surrogateescape"), identity)


def toolchain_folders(toolchain: Toolchain) -> dict[str, str]:
    return {f"<cuda{i}>": path for i, path in enumerate(toolchain.include_dirs)}


def write_job(
    variant: Variant, unit: Unit, project: Project, toolchain: Toolchain, extras: Extras
) -> dict[str, Any]:
    own = toolchain_folders(toolchain)
    stand_ins = {f"{STAND_INS}/{name}": text for name, text in STD_HEADERS.items()}
    stand_ins |= {f"{REPLACED}/{name}": text for name, text in REPLACEMENTS.items()}
    stand_ins[PRELUDE] = _prelude(variant, extras)
    tree = Tree(
        texts=project.texts | {label: (text, label) for label, text in stand_ins.items()},
        folders=project.folders | own,
        toolchain=dict.fromkeys((STAND_INS, REPLACED))
        | {it: toolchain.own_entries[own[it]] for it in own},
    )
    named = (packages.PACKAGES[name].folders for name in variant.template.include_packages)
    is_linked, own_folder = unit.label in project.linked, split_label(unit.label)[0]
    # Packages follow the toolchain, since one may share its folder with another CUDA's headers.
    search_path = [
        *([own_folder] if is_linked else []),
        *(name for name in project.search_path if not (is_linked and name == SOURCE_FOLDER)),
        REPLACED,
        *own,
        *sum(named, ()),
        STAND_INS,
        *extras.folders,
    ]
    early = {name: it for name, it in variant.defines.items() if name.startswith(_CONFIGURING)}
    options = [
        f"--gpu-architecture={variant.arch}",
        f"--pre-include=/{PRELUDE}",
        *("-I." if name == SOURCE_FOLDER else f"-I/{name}" for name in search_path),
        *(f"-D{name}={value}" for name, value in early.items()),
        "--device-as-default-execution-space",  # for <cuda.h>, and helpers with no __device__
        "--device-int128",
        "--ptxas-options=-v",
        *(_SINCE_12_9 if toolchain.version >= (12, 9) else ()),
        *for_nvrtc(variant.template.options),
        *unit.options,
    ]
    return {
        "library": toolchain.library,
        "tree": tree,
        "filename": f"/{unit.label}" if is_linked else unit.label,
        "epilogue": unit.epilogue,
        "options": options,
        "expressions": unit.expressions,
    }


def _prelude(variant: Variant, extras: Extras) -> str:
    """Return what precedes the source: the probe, the headers that it is given, and the defines.

    A define such as `T` or `N` comes last, since it would break those headers.
    """
    dtypes = map(find_dtype, variant.params.values())
    headers = sorted({dtype.header for dtype in dtypes if dtype and dtype.header})
    late = (it for it in variant.defines.items() if not it[0].startswith(_CONFIGURING))
    return "\n".join(
        [
            probe.PROBE_SOURCE,
            *(f"#include <{header}>" for header in (*headers, *extras.headers)),
            *(f"#define {name} {value}" for name, value in late),
            "",
        ]
    )
