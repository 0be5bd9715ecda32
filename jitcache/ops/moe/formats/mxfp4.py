"""MXFP4: e2m1 values, with a power of two for each 32 channels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...host import Call
from ...host.kinds import Tensor
from ..halves import Halves
from .widened import WidenedFormat, as_group_table, check_group_table, group_table_map

_GROUP = 32


class Mxfp4(NamedTuple):
    """MXFP4 weights: each value stands for itself times 2^(its block's scale - 127)."""

    values: Tensor  # uint8 [experts, F, K / 2], with the even channel in the low half of a byte
    scales: Tensor  # uint8 [experts, F, K / 32], with F contiguous

    @classmethod
    def from_checkpoint(cls, blocks: Tensor, scales: Tensor) -> "Mxfp4":
        """Take gpt-oss's tensors. Only the scales are copied.

        Args:
            blocks: uint8 `[experts, F, K / 32, 16]` or `[experts, F, K / 2]`.
            scales: uint8 `[experts, F, K / 32]`.
        """
        return cls(blocks.flatten(2), as_group_table(scales))


class Mxfp4Format(WidenedFormat):
    name = "mxfp4"
    container = Mxfp4
    features = ("Mxfp4",)
    dtypes = ("bfloat16",)

    def has_members(self, dtypes: Sequence[str], ranks: Sequence[int]) -> bool:
        return list(dtypes) == ["uint8", "uint8"]

    def check_weights(self, w: Any, dtype: str, halves: Halves) -> int:
        k = 2 * w.values.shape[2]
        w.values.require(
            w.values.dtype == "uint8" and k % _GROUP == 0,
            f"be uint8 [experts, F, K / 2], with K a multiple of {_GROUP}",
        )
        check_group_table(w, "scales", "uint8", k // _GROUP, halves)
        return k  # type: ignore[no-any-return]

    def fields(self, call: Call, w: Any, halves: Halves) -> dict[str, Any]:
        return {"w_scale_map": group_table_map(call, w.scales, _GROUP)}
