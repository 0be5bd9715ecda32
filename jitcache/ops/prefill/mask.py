"""`pack_mask`: from booleans to the bits that prefill attention reads."""

import struct
from typing import NamedTuple

import torch

from ...errors import UsageError
from ..library import CustomOp, is_traced
from ..ragged import LENGTHS
from ..rules import MOST_TOKENS
from ..tensors import Spec, current_stream, describe, require_one_gpu, specialize
from .config import PACK_MASK

_PARAMS = struct.Struct(f"@3P {LENGTHS.size}s {LENGTHS.size}s 3q 3i4x")  # prefill/pack_mask.cu


class PackedMask(NamedTuple):
    bits: torch.Tensor  # int32 [rows / 64, columns / 64, 128]
    rows: torch.Tensor  # int32 [requests + 1]: where each request's rows start


def pack_mask(
    mask: torch.Tensor,
    *,
    cu_seqlens: torch.Tensor | None = None,
    q_lens: torch.Tensor | None = None,
    cu_kv_seqlens: torch.Tensor | None = None,
    kv_lens: torch.Tensor | None = None,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> PackedMask:
    """Pack a custom mask for `prefill_attention`. docs/prefill.md has the layout.

    Args:
        mask: bool `[requests, queries, keys]` of any strides; True lets the query see the key.
        cu_seqlens: With the next three, the lengths as `prefill_attention` takes them. Entries past
            them are not read. By default a request has all of its queries and keys.
        out: An earlier result for a mask of this shape, to write to.
    """
    if is_traced(mask):
        traced: PackedMask = _OP(
            out, mask=mask, cu_seqlens=cu_seqlens, q_lens=q_lens,
            cu_kv_seqlens=cu_kv_seqlens, kv_lens=kv_lens,
        )  # fmt: skip
        return traced
    spec = describe("mask", mask)
    spec.require(
        spec.dtype is torch.bool and len(spec.shape) == 3, "be bool [requests, queries, keys]"
    )
    requests, _, keys = spec.shape
    spec.require(keys <= 2**21, "have at most 2^21 keys")
    q, q_spec = _lengths(requests, cu_seqlens=cu_seqlens, q_lens=q_lens)
    kv, kv_spec = _lengths(requests, cu_kv_seqlens=cu_kv_seqlens, kv_lens=kv_lens)

    bits, rows = out or _results(mask)
    results = (describe("out's bits", bits), describe("out's rows", rows))
    for result, shape in zip(results, _shapes(mask), strict=True):
        result.require_dense(torch.int32, *shape)
    require_one_gpu(spec, q_spec, kv_spec, *results)

    if not requests:
        return PackedMask(bits, rows.zero_())
    addresses = (mask.data_ptr(), bits.data_ptr(), rows.data_ptr())
    specialize(PACK_MASK, spec.device, {})(
        _PARAMS.pack(*addresses, q, kv, *spec.strides, *spec.shape),
        grid=results[0].shape[:2],
        stream=current_stream(spec.device),
        device=spec.device,
    )
    return PackedMask(bits, rows)


def _shapes(mask: torch.Tensor) -> list[tuple[int, ...]]:
    requests, queries, keys = mask.shape
    height = 2 * torch.sym_max((queries + 127) // 128, 1)
    width = 4 * torch.sym_max((keys + 255) // 256, 1)
    return [(requests * height, width, 128), (requests + 1,)]


def _results(mask: torch.Tensor, **_: object) -> list[torch.Tensor]:
    return [mask.new_empty(shape, dtype=torch.int32) for shape in _shapes(mask)]


def _lengths(requests: int, **given: torch.Tensor | None) -> tuple[bytes, Spec | None]:
    """`given` has the cumulative lengths, and then the plain ones."""
    bounds, counts = (None if x is None else describe(name, x) for name, x in given.items())
    if bounds and counts:
        raise UsageError(f"pass {bounds.name} or {counts.name}, not both")
    if spec := bounds or counts:
        spec.require_dense(torch.int32, requests + bool(bounds))
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in given.values())
    return LENGTHS.pack(*addresses, MOST_TOKENS), spec


_OP = CustomOp(
    pack_mask,
    "Tensor mask",
    {"Tensor": "cu_seqlens q_lens cu_kv_seqlens kv_lens"},
    _results,
    join=PackedMask,
)
