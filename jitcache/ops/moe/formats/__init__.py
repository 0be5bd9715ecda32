"""The formats of experts' weights. Each is one type, in a file of its own with its quantiser."""

from ...host.checks import require_known
from .block_fp8 import BlockFp8Format
from .channel_fp8 import ChannelFp8Format
from .int4 import Int4Format
from .mxfp4 import Mxfp4Format
from .nvfp4 import Nvfp4Format
from .plain import PlainFormat

# Where several have a custom op's tensors as their members, the first is meant.
FORMATS = {
    it.name: it
    for it in (
        Int4Format(zero_points=False),
        Int4Format(zero_points=True),
        Mxfp4Format(),
        ChannelFp8Format(),
        BlockFp8Format(),
        Nvfp4Format(),
        PlainFormat(),
    )
}


def format_named(name: object) -> PlainFormat:
    """Return the format of a manifest's row."""
    require_known([str(name)], FORMATS, "format")
    return FORMATS[str(name)]


def format_of(w: object) -> PlainFormat:
    """Return the format of a call's weights."""
    return next((it for it in FORMATS.values() if it.holds(w)), FORMATS["plain"])
