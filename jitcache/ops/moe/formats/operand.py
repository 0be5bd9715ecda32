"""The kind of an argument that may be in any format."""

from typing import Annotated, Any

from ....errors import UsageError
from ...host.kinds import Kind, Tensor
from . import FORMATS
from .block_fp8 import BlockFp8
from .channel_fp8 import ChannelFp8
from .int4 import Int4
from .mxfp4 import Mxfp4
from .nvfp4 import Nvfp4

_CONTAINERS = tuple(dict.fromkeys(it.container for it in FORMATS.values() if it.container))


class Operand(Kind):
    """A tensor, or a format's tuple. The format checks the members after the values."""

    schema, numbers_vary = "Tensor[]", True
    parts = ("{}", "{}'s scales", "{}'s global_scale or zero_points")

    def check(self, name: str, value: Any) -> Any:
        super().check(name, value[0] if isinstance(value, _CONTAINERS) else value)
        return value

    def to_schema(self, value: Any) -> Any:
        if isinstance(value, _CONTAINERS):
            return [it for it in value if it is not None]
        if isinstance(value, (tuple, list)):
            raise UsageError("x and w must each be a torch tensor or a format's own tuple")
        return value

    def from_schema(self, value: Any) -> Any:
        """A schema has only lists of tensors, so there a format is told by its members."""
        dtypes = [str(it.dtype).removeprefix("torch.") for it in value]
        ranks = [len(it.shape) for it in value]
        for it in FORMATS.values():
            if it.has_members(dtypes, ranks):
                return it.container(*value)
        return value[0] if len(value) == 1 else tuple(value)


Tokens = Annotated[Tensor | BlockFp8 | Nvfp4, Operand()]
Weights = Annotated[Tensor | BlockFp8 | ChannelFp8 | Nvfp4 | Mxfp4 | Int4, Operand()]
