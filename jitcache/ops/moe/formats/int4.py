"""INT4: a 16-bit scale, and perhaps a zero point, for each group of 32, 64 or 128 channels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...host import Call
from ...host.kinds import Tensor, require_tensor
from ..halves import Halves
from .widened import WidenedFormat, as_group_table, check_group_table, group_table_map

_GROUP_SHIFTS = {32: 1, 64: 2, 128: 3}


class Int4(NamedTuple):
    """INT4 weights: a code of 0 to 15 stands for (code - its zero point) * its scale."""

    values: Tensor  # int32 [experts, F, K / 8], with channel 8w + i in bits 4i to 4i + 3 of word w
    scales: Tensor  # [experts, F, K / group] in the tokens' dtype, with F contiguous
    zero_points: Tensor | None = None  # uint8 from 0 to 15, laid out as the scales; None for 8

    @classmethod
    def from_checkpoint(
        cls, values: Tensor, scales: Tensor, zero_points: Tensor | None = None
    ) -> "Int4":
        """Take compressed-tensors' values as they are, and copy the others into their order."""
        zeros = None if zero_points is None else as_group_table(zero_points)
        return cls(values, as_group_table(scales), zeros)


class Int4Format(WidenedFormat):
    container = Int4

    def __init__(self, zero_points: bool) -> None:
        self._zero_points = zero_points
        self.name = "int4_zero_points" if zero_points else "int4"
        self.features = ("Int4", "ZeroPoints") if zero_points else ("Int4",)

    def holds(self, w: object) -> bool:
        return isinstance(w, Int4) and (w.zero_points is not None) == self._zero_points

    def has_members(self, dtypes: Sequence[str], ranks: Sequence[int]) -> bool:
        return dtypes[0] == "int32" and len(dtypes) in (2, 3)

    def check_weights(self, w: Any, dtype: str, halves: Halves) -> int:
        w.values.require(w.values.dtype == "int32", "be int32 [experts, F, K / 8]")
        k, scales = 8 * w.values.shape[2], require_tensor(f"{w.values.name}'s scales", w.scales)
        scales.require(
            scales.rank == 3 and any(k == group * scales.shape[2] for group in _GROUP_SHIFTS),
            f"be [experts, F, K / group], for K = {k} and groups of 32, 64 or 128",
        )
        check_group_table(w, "scales", dtype, scales.shape[2], halves)
        if self._zero_points:
            check_group_table(w, "zero_points", "uint8", scales.shape[2], halves)
        return k  # type: ignore[no-any-return]

    def fields(self, call: Call, w: Any, halves: Halves) -> dict[str, Any]:
        group = int(8 * w.values.shape[2] // w.scales.shape[2])
        return {
            "w_scale_map": group_table_map(call, w.scales, group),
            "w_zero_map": w.zero_points and group_table_map(call, w.zero_points, group),
            "group_shift": _GROUP_SHIFTS[group],
        }
