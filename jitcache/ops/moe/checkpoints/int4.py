"""Converts the three packings of 4-bit integers. Each puts eight codes in an int32, from bit 0 up.

|                    | codes                 | zero points                | scales        |
| ------------------ | --------------------- | -------------------------- | ------------- |
| compressed-tensors | [F, K / 8]            | [F / 8, groups]            | [F, groups]   |
| GPTQ               | [K / 8, F]            | [groups, F / 8], less one  | [groups, F]   |
| AWQ                | [K, F / 8], shuffled  | [groups, F / 8], shuffled  | [groups, F]   |
"""

from ....errors import UsageError
from ...host.checks import DTYPES_16BIT
from ...host.kinds import DType, Tensor
from ..formats.int4 import Int4
from .stored import Stored, require

_FLOATS = (*DTYPES_16BIT, "float32")
_GROUP_SIZES = (128, 64, 32)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight neighbouring rows lies in its word
_SYMMETRIC_ZERO = 8


def from_compressed_tensors(stored: Stored, words: Tensor, dtype: DType | None) -> Int4:
    scales = stored.take("weight_scale", *_FLOATS)
    if "weight_shape" in stored:  # the only tensor that tells 4 bits from 8
        shapes = stored.take("weight_shape", "int64", "int32", ranks=[2])
        is_4_bits = (shapes[:, 1::2] == 8 * words.shape[2]).all()
        require("weight_packed", words, is_4_bits, "have 4 bits for each channel of weight_shape")
    _require_channels_in_order(stored, "weight_g_idx", 8 * words.shape[2], scales.shape[2])
    zeros = None
    if "weight_zero_point" in stored:
        zeros = _unpack(stored.take("weight_zero_point", "int32").mT).mT
    return _int4(words, scales, zeros, dtype)


def from_gptq(stored: Stored, dtype: DType | None, zeros_less_one: bool) -> Int4:
    words, scales = stored.take("qweight", "int32").mT, stored.take("scales", *_FLOATS).mT
    zeros = _unpack(stored.take("qzeros", "int32")).mT + zeros_less_one
    require("qzeros, unpacked,", zeros, zeros.shape == scales.shape, "have 4 bits for each scale")
    if (zeros > 15).any():  # a zero point of 0, on whose neighbours GPTQ's packers disagree
        raise UsageError("qzeros has a 15, which the first GPTQ format cannot hold: is it gptq_v2?")
    _require_channels_in_order(stored, "g_idx", 8 * words.shape[2], scales.shape[2])
    return _int4(words, scales, None if (zeros == _SYMMETRIC_ZERO).all() else zeros, dtype)


def from_awq(stored: Stored, dtype: DType | None) -> Int4:
    shuffled, scales = stored.take("qweight", "int32"), stored.take("scales", *_FLOATS).mT
    experts, k, eighth = shuffled.shape
    require("qweight", shuffled, k % 8 == 0, "be [experts, K, F / 8], with K a multiple of 8")
    words = shuffled.new_empty(experts, 8 * eighth, k // 8)
    for expert in range(experts):  # one at a time, since unpacked codes take more memory
        words[expert] = _pack(_unshuffle(shuffled[expert]).T)
    return _int4(words, scales, _unshuffle(stored.take("qzeros", "int32")).mT, dtype)


def _int4(words: Tensor, scales: Tensor, zeros: Tensor | None, dtype: DType | None) -> Int4:
    """The arguments are `[experts, F, ...]`. A large group becomes several that share its scale."""
    k, groups = 8 * words.shape[2], scales.shape[2]
    size = next((it for it in _GROUP_SIZES if groups and k % (groups * it) == 0), None)
    if size is None or scales.shape[:2] != words.shape[:2]:
        raise UsageError(
            f"weights of {[*words.shape[:2], k]} need a scale for each multiple of 32 channels "
            f"of each row, and have {list(scales.shape)}"
        )
    repeats = k // (groups * size)
    if zeros is not None:
        require(
            "the zero points, unpacked,", zeros, zeros.shape == scales.shape, "match the scales"
        )
        zeros = zeros.repeat_interleave(repeats, 2)
    scales = scales.to(dtype or scales.dtype).repeat_interleave(repeats, 2)
    return Int4.from_checkpoint(words.contiguous(), scales, zeros)


def _require_channels_in_order(stored: Stored, name: str, k: int, groups: int) -> None:
    """With activation order, this tensor scatters each group over the channels."""
    import torch

    if name in stored:
        found = stored.take(name, "int32", "int64", ranks=[2])
        in_order = torch.arange(found.shape[1], device=found.device) % k * groups // k
        require(name, found, (found == in_order).all(), "keep each group's channels together")


def _unpack(words: Tensor) -> Tensor:
    import torch

    pairs = words.contiguous().flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(*words.shape[:-1], 8 * words.shape[-1])


def _pack(codes: Tensor) -> Tensor:
    import torch

    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)


def _unshuffle(words: Tensor) -> Tensor:
    return _unpack(words).view(*words.shape, 8)[..., _AWQ_PLACES].flatten(-2)
