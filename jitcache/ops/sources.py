"""Where the operators' CUDA sources are."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_INSTALLED = _PACKAGE / "kernels_src"

# A wheel holds them inside the package; a checkout, beside it.
KERNELS_SRC = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / "kernels_src"

_FOLDER = f"{KERNELS_SRC.resolve()}/"


def is_shipped(source: str) -> bool:
    return source.startswith(_FOLDER)


def needs_hopper(source: str) -> bool:
    return source.startswith((f"{_FOLDER}attention/prefill/", f"{_FOLDER}moe/"))
