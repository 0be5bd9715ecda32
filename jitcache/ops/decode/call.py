"""`decode_attention`."""

import struct
from typing import Literal

import torch

from ...errors import UsageError
from ...registry import default_registry
from ..scratch import scratch_for
from ..tensors import finite_number, scale_argument, spec_of
from .plan import plan_decode

_PARAMS = struct.Struct("@5P Pf Pf0P f3i 4q")  # Params in kernels_src/decode/config.cuh


def decode_attention(
    q: torch.Tensor,
    kv_cache: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    seq_lens: torch.Tensor,
    page_table: torch.Tensor | None = None,
    *,
    layout: Literal["NHD", "HND"] | None = None,
    scale: float | None = None,
    k_scale: float | torch.Tensor = 1.0,
    v_scale: float | torch.Tensor = 1.0,
    out: torch.Tensor | None = None,
    pdl: bool = True,
) -> torch.Tensor:
    """Attend from one token of each request to a cache that already holds that token.

    The call never waits for the GPU, and can be captured in a CUDA graph and replayed with other
    lengths and tables. docs/decode.md has the cache layouts.

    Args:
        q: float16 or bfloat16 `[requests, heads, head_dim]`.
        kv_cache: A (K, V) pair, or one tensor of both, in q's dtype or float8_e4m3fn.
        seq_lens: int32 `[requests]`. A request of length 0 gives zeros.
        page_table: int32 `[requests, max_pages]`, or `[requests, 1, 2, max_pages]` with separate K
            and V entries. None for a linear cache.
        layout: Whether a page is `[tokens, heads, D]` ("NHD") or `[heads, tokens, D]` ("HND").
            TensorRT-LLM's two layouts need none.
        scale: The logits' factor; `head_dim ** -0.5` by default.
        k_scale: K is the stored value times this: a number, or one float32 on the GPU.
        v_scale: The same for V.
        out: Where to write the result, which has q's shape and dtype.
        pdl: Let the kernel set itself up while the one before it finishes.
    """
    try:
        k, v = kv_cache if isinstance(kv_cache, tuple | list) else (kv_cache, kv_cache)
        q_spec = spec_of(q)
        specs = (
            spec_of(k),
            None if v is kv_cache else spec_of(v),
            spec_of(seq_lens),
            None if page_table is None else spec_of(page_table),
            None if out is None else spec_of(out),
        )
    except (AttributeError, TypeError, ValueError):
        raise UsageError(
            "q, seq_lens, page_table and out must be torch tensors, and kv_cache one or a pair"
        ) from None
    function, grid, pack_cache, scratch, default_scale, sizes = plan_decode(
        default_registry(), q_spec, *specs, layout
    )
    if out is None:
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
    if not sizes[0]:
        return out

    device = q_spec[3]
    previous = torch._C._cuda_exchangeDevice(device)
    try:
        q_address, out_address = q.data_ptr(), out.data_ptr()
        if (q_address | out_address) % 16:
            raise UsageError(f"{'q' if q_address % 16 else 'out'} must be aligned to 16 bytes")
        table_address = 0 if page_table is None else page_table.data_ptr()
        stream = torch._C._cuda_getCurrentRawStream(device)
        params = _PARAMS.pack(
            q_address,
            out_address,
            seq_lens.data_ptr(),
            *scratch_for(device, stream, *scratch),
            *scale_argument("k_scale", k_scale, device),
            *scale_argument("v_scale", v_scale, device),
            default_scale if scale is None else finite_number("scale", scale),
            *sizes,
        )
        cache = pack_cache(k.data_ptr(), v.data_ptr(), table_address)
        function(cache, params, grid=grid, stream=stream, pdl=pdl)
    finally:
        if previous != device:
            torch._C._cuda_maybeExchangeDevice(previous)
    return out
