"""The two block formats, and the rules for their tensors."""

import struct
from typing import NamedTuple

import torch

from ...errors import UsageError
from ..tensors import Spec, pack_scale

BLOCK = 128

_STRIDE = struct.Struct("@q")


class BlockFp8(NamedTuple):
    """DeepSeek's FP8: each value stands for itself times its block's scale."""

    values: torch.Tensor  # float8_e4m3fn: tokens [rows, K], or weights [experts, F, K]
    scales: torch.Tensor  # float32: [K / 128, rows], or [experts, F / 128, K / 128]


class Nvfp4(NamedTuple):
    """NVFP4: each value stands for itself times its block's scale, over the global scale."""

    values: torch.Tensor  # uint8 [..., K / 2], with the even channel in the low half of a byte
    scales: torch.Tensor  # float8_e4m3fn [..., K / 16]
    global_scale: float | torch.Tensor  # float32: one, or for weights one for each expert


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def check_block_scales(values: Spec, scales: Spec) -> None:
    *experts, rows, k = values.shape
    if experts:
        scales.require_dense(torch.float32, *experts, blocks(rows), blocks(k))
    else:
        scales.require_shape(torch.float32, blocks(k), rows)
        scales.require_dense_rows()


def check_nvfp4(values: Spec, scales: Spec) -> int:
    """Return K."""
    *outer, size = values.shape
    values.require(
        values.dtype in (torch.uint8, torch.float4_e2m1fn_x2) and size % 16 == 0,
        "be uint8 [..., K / 2], with K a multiple of 32",
    )
    values.require_aligned_rows()
    scales.require_shape(torch.float8_e4m3fn, *outer, size // 8)
    scales.require_dense_rows()
    return 2 * size


def pack_expert_scale(name: str, scale: float | torch.Tensor, device: int, experts: int) -> bytes:
    """Return the kernels' `ExpertScale`."""
    if not isinstance(scale, torch.Tensor) or scale.numel() == 1:
        return pack_scale(name, device, scale) + _STRIDE.pack(0)
    if (scale.dtype, scale.shape, scale.get_device()) != (torch.float32, (experts,), device):
        raise UsageError(f"{name} must be a number, or 1 or {experts} float32 on cuda:{device}")
    return struct.pack("@P8xq", scale.data_ptr(), scale.stride(0))
