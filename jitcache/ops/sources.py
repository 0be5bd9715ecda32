"""Where the operators' CUDA sources are."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_INSTALLED = (
    _PACKAGE / "kernels_src"
)  # a wheel holds them inside the package; a checkout, beside it

KERNELS_SRC = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / "kernels_src"
