"""e4m3 weights with a float32 scale for each row, or for each expert."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...host import Call
from ...host.kinds import Tensor, require_tensor
from ..halves import Halves
from .block_fp8 import ScaledTokensFormat


class ChannelFp8(NamedTuple):
    """FP8 weights per channel or per tensor: each value stands for itself times its scale."""

    values: Tensor  # float8_e4m3fn [experts, F, K]
    scales: Tensor  # float32 [experts, F], or [experts]


class ChannelFp8Format(ScaledTokensFormat):
    name = "channel_fp8"
    container = ChannelFp8
    features = ("ChannelScales",)

    def has_members(self, dtypes: Sequence[str], ranks: Sequence[int]) -> bool:
        return list(ranks) in ([3, 1], [3, 2])

    def check_weights(self, w: Any, dtype: str, halves: Halves) -> int:
        experts, rows, _ = w.values.shape
        scales = require_tensor(f"{w.values.name}'s scales", w.scales)
        scales.require(
            scales.dtype == "float32" and scales.shape in ((experts, rows), (experts,)),
            f"be float32 [{experts}, {rows}] or [{experts}]",
        )
        return super().check_weights(w, dtype, halves)

    def fields(self, call: Call, w: Any, halves: Halves) -> dict[str, Any]:
        expert, row = w.scales.strides[0], w.scales.strides[1] if w.scales.rank == 2 else 0
        return {"w_scales": w.scales, "w_scales_expert_stride": expert, "w_scales_row_stride": row}
