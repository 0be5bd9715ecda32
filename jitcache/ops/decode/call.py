"""`decode_attention`."""

import struct
from typing import Literal

import torch

from ...errors import UsageError
from ..plans import PlanCache, absent
from ..tensors import pack_float_scales, pack_scales
from .plan import SIZES, plan_decode

_PARAMS = struct.Struct(f"@5P 48s {SIZES.size}s")  # kernels_src/decode/config.cuh

_SCALES = ("scale", "k_scale", "v_scale")

_plans = PlanCache(plan_decode, "q", "kv_cache", "kv_cache's V", "seq_lens", "page_table", "out")
_NO_V, _NO_TABLE, _NO_OUT = absent(), absent(), absent()


def decode_attention(
    q: torch.Tensor,
    kv_cache: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    seq_lens: torch.Tensor,
    page_table: torch.Tensor | None = None,
    *,
    layout: Literal["NHD", "HND"] | None = None,
    scale: float | torch.Tensor | None = None,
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
        scale: The logits' factor; `head_dim ** -0.5` by default. Each scale is a number, or
            one float32 on the GPU.
        k_scale: K is the stored value times this.
        v_scale: The same for V.
        out: Where to write the result, which has q's shape and dtype.
        pdl: Let the kernel set itself up while the one before it finishes.
    """
    if isinstance(kv_cache, (tuple, list)) and len(kv_cache) == 2:
        k, v = kv_cache
    else:
        k, v = kv_cache, _NO_V
    table = _NO_TABLE if page_table is None else page_table
    function, device, grid, pack_cache, scratch, allocate_out, default_scale, sizes = _plans.get(
        layout, (q, k, v, seq_lens, table, _NO_OUT if out is None else out)
    )
    if out is None:
        out = allocate_out()
    if grid is None:
        return out

    q_address, k_address, out_address = q.data_ptr(), k.data_ptr(), out.data_ptr()
    if (q_address | out_address) % 16:
        raise UsageError(f"{'q' if q_address % 16 else 'out'} must be aligned to 16 bytes")
    cache = pack_cache(k_address, v.data_ptr() or k_address, table.data_ptr())
    if scale is None:
        scale = default_scale
    all_floats = type(scale) is type(k_scale) is type(v_scale) is float
    pack = pack_float_scales if all_floats else pack_scales
    scales = pack(_SCALES, device, scale, k_scale, v_scale)
    stream = torch._C._cuda_getCurrentRawStream(device)
    memory, counters = scratch.addresses(stream)
    lens = seq_lens.data_ptr()
    params = _PARAMS.pack(q_address, out_address, lens, memory, counters, scales, sizes)
    function(cache, params, grid=grid, stream=stream, device=device, pdl=pdl)
    return out
