"""Converts experts' weights, once, from a checkpoint's tensors to a format of the operators."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ...host.checks import DTYPES_16BIT, E4M3, require_known
from ...host.kinds import DType, Tensor
from ...host.symbols import ceil_div
from ..formats.block_fp8 import BLOCK, BlockFp8
from ..formats.channel_fp8 import ChannelFp8
from ..formats.mxfp4 import Mxfp4
from ..formats.nvfp4 import Nvfp4
from . import int4
from .stored import Stored, dtype_of, require

_FLOATS = (*DTYPES_16BIT, "float32")


def convert_weights(
    quant_method: str, *parts: Mapping[str, Tensor], dtype: DType | None = None
) -> Any:
    """Return one projection's quantised weights as `moe` takes them. See docs/experts.md.

    The result shares memory with the tensors where it can. One that it does not understand is
    refused.

    Args:
        quant_method: As in the checkpoint's config: "fp8", "compressed-tensors", "modelopt",
            "mxfp4", "awq" or "gptq"; or "gptq_v2" where `checkpoint_format` says so.
        parts: The tensors under the last part of their names, such as `qweight`, each stacked over
            the experts. With two parts, the gate's and then the up projection's, the rows of the
            second follow those of the first.
        dtype: That of the tokens, which INT4's scales must have. By default they keep their own.
    """
    require_known([quant_method], _METHODS, "quant_method")
    stored = Stored(parts, row_axis=2 if quant_method.startswith(("awq", "gptq")) else 1)
    weights = _METHODS[quant_method](stored, dtype)
    stored.require_all_taken()
    return weights


def _fp8(stored: Stored, values: Tensor) -> BlockFp8 | ChannelFp8:
    """The scales' shape says what each is for. Despite its name, `weight_scale_inv` multiplies."""
    name = "weight_scale_inv" if "weight_scale_inv" in stored else "weight_scale"
    scales = stored.take(name, *_FLOATS, "float8_e8m0fnu", ranks=[2, 3]).float()
    experts, rows, k = values.shape
    blocks_join = stored.parts == 1 or rows % (stored.parts * BLOCK) == 0  # none spans two parts
    if blocks_join and scales.shape == (experts, ceil_div(rows, BLOCK), ceil_div(k, BLOCK)):
        return BlockFp8(values, scales.contiguous())
    count = scales.shape[1]
    rule = f"be one for each tensor, row or {BLOCK} x {BLOCK} block of {list(values.shape)}"
    fits = count in (1, 2, rows) and scales.numel() == experts * count and rows % count == 0
    require(name, scales, fits and len(scales) == experts, rule)
    return ChannelFp8(values, scales.flatten(1).repeat_interleave(rows // count, 1))


def _global_scale(stored: Stored, name: str) -> Tensor:
    return stored.take(name, *_FLOATS, ranks=[2]).float().squeeze(1)


def _compressed_tensors(stored: Stored, dtype: DType | None) -> Any:
    if "weight_packed" not in stored:
        return _fp8(stored, stored.take("weight", E4M3))
    values = stored.take("weight_packed", "int32", "uint8")
    if dtype_of(values) == "int32":
        return int4.from_compressed_tensors(stored, values, dtype)
    if "weight_global_scale" not in stored:
        return Mxfp4.from_checkpoint(values, stored.take("weight_scale", "uint8"))
    scales, whole = stored.take("weight_scale", E4M3), _global_scale(stored, "weight_global_scale")
    return Nvfp4.from_compressed_tensors(values, scales, weight_global_scale=whole)


def _modelopt(stored: Stored, dtype: DType | None) -> Any:
    values = stored.take("weight", E4M3, "uint8")
    if dtype_of(values) == E4M3:
        return _fp8(stored, values)
    scales, whole = stored.take("weight_scale", E4M3), _global_scale(stored, "weight_scale_2")
    return Nvfp4.from_modelopt(values, scales, weight_scale_2=whole)


def _mxfp4(stored: Stored, dtype: DType | None) -> Mxfp4:
    blocks = stored.take("blocks", "uint8", ranks=[3, 4])
    return Mxfp4.from_checkpoint(blocks, stored.take("scales", "uint8"))


_METHODS: dict[str, Callable[[Stored, DType | None], Any]] = {
    "fp8": lambda stored, dtype: _fp8(stored, stored.take("weight", E4M3)),
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "awq": int4.from_awq,
    "gptq": partial(int4.from_gptq, zeros_less_one=True),
    "gptq_v2": partial(int4.from_gptq, zeros_less_one=False),
}
