"""The formats of experts' weights. Each is one type, in a file of its own with its quantiser."""

from collections.abc import Mapping
from typing import Any

from .block_fp8 import BlockFp8Format
from .nvfp4 import Nvfp4Format
from .plain import PlainFormat

FORMATS = {it.name: it for it in (BlockFp8Format(), Nvfp4Format(), PlainFormat())}


def format_of(w: object) -> PlainFormat:
    """Return the format of a call's weights."""
    for it in FORMATS.values():
        if it.container is not None and isinstance(w, it.container):
            return it
    return FORMATS["plain"]


def stored_format(quantization_config: Mapping[str, Any]) -> str:
    """Return the name of the format that a Hugging Face config gives its experts."""
    return next(it.name for it in FORMATS.values() if it.stores(quantization_config))
