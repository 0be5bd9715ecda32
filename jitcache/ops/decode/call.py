"""`decode_attention` and `generation_step`."""

import struct
from typing import Any, Literal, NamedTuple, Unpack

import torch

from ...errors import UsageError
from ..library import CustomOp, is_traced
from ..plans import PlanCache, absent
from ..tensors import current_stream, pack_float_scales, pack_scales, require_aligned
from . import schema
from .features import Extras, Features
from .plan import QKV_SIZES, SIZES, plan_decode

KvCache = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Layout = Literal["NHD", "HND"]
Scale = float | torch.Tensor

_POINTERS = struct.Struct("@6P")
_PARAMS = struct.Struct(f"@5P 64s {SIZES.size}s {_POINTERS.size}s")  # kernels_src/decode/params.cuh
_PACKED_QKV = struct.Struct(f"@2P {QKV_SIZES.size}s")  # kernels_src/decode/append.cu

_PAIRS = (tuple, list)
_SCALES = ("scale", "k_scale", "v_scale", "out_scale")
_REQUIRED = ("q", "kv_cache", "kv_cache's V", "seq_lens", "page_table", "out")

_plans = PlanCache(plan_decode, *_REQUIRED, *Extras._fields)
_NO_V, _NO_TABLE, _NO_OUT = absent(), absent(), absent()
_NO_EXTRAS = {name: absent() for name in Extras._fields}


class _Step(NamedTuple):
    """Passed as `bias`, it makes `decode_attention` run a whole step.

    A function that both called would add a Python call to every plain one.
    """

    bias: torch.Tensor | None


def decode_attention(
    q: torch.Tensor,
    kv_cache: KvCache,
    seq_lens: torch.Tensor,
    page_table: torch.Tensor | None = None,
    *,
    layout: Layout | None = None,
    scale: Scale | None = None,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    out: torch.Tensor | None = None,
    pdl: bool = True,
    **features: Unpack[Features],
) -> Any:
    """Attend from each request's new tokens to a cache that already holds them.

    The call never waits for the GPU, and can be captured in a CUDA graph and replayed with other
    lengths and tables. docs/decode.md has the cache layouts and the features.

    Args:
        q: float16 or bfloat16 `[tokens, heads, head_dim]`: a token for each request, or its drafts.
        kv_cache: A (K, V) pair, or one tensor of both, in q's dtype, int8 or float8_e4m3fn.
        seq_lens: int32 `[requests]`, new tokens included. A request of length 0 gives zeros.
        page_table: int32 `[requests, max_pages]`, or `[prompts, beams, 2, max_pages]` with separate
            K and V entries. None for a linear cache.
        layout: Whether a page is `[tokens, heads, D]` ("NHD") or `[heads, tokens, D]` ("HND").
            TensorRT-LLM's two layouts need none.
        scale: The logits' factor; `head_dim ** -0.5` by default. Each scale is a number, or
            one float32 on the GPU.
        k_scale: K is the stored value times this.
        v_scale: The same for V.
        out: Where to write the result, which has q's shape.
        pdl: Let the kernel set itself up while the one before it finishes.
        features: Windows, soft cap, sinks, statistics, e4m3 output, speculative tokens, beams
            and left padding.

    Returns:
        The output; with `stats`, the output and the statistics.
    """
    if is_traced(q):
        return _DECODE(
            out, q=q, kv_cache=kv_cache, seq_lens=seq_lens, page_table=page_table,
            layout=layout, scale=scale, k_scale=k_scale, v_scale=v_scale, pdl=pdl, **features,
        )  # fmt: skip
    if isinstance(kv_cache, _PAIRS) and len(kv_cache) == 2:
        k, v = kv_cache
    else:
        k, v = kv_cache, _NO_V
    table = _NO_TABLE if page_table is None else page_table
    out_scale, stats, pointers, starts_address = 1.0, None, b"", 0
    if features:
        given_stats = features.get("stats")
        out_scale, extras, options = _take_tensors(features)
        tensors = (q, k, v, seq_lens, table, _NO_OUT if out is None else out, *extras)
        plan = _plans.get((layout, *options), tensors)
        *addresses, stats_address, bias_address, starts_address = [it.data_ptr() for it in extras]
        if features.get("stats"):
            stats = given_stats if isinstance(given_stats, torch.Tensor) else plan.allocate_stats()
            stats_address = require_aligned("stats", stats.data_ptr(), 8)
        pointers = _POINTERS.pack(*addresses, stats_address)
    elif out is None:
        plan = _plans.get(layout, (q, k, v, seq_lens, table))
    else:
        plan = _plans.get(layout, (q, k, v, seq_lens, table, out))
    if out is None:
        out = plan.allocate_out()
    if plan.grid is None:
        return out if stats is None else (out, stats)

    device, append = plan.device, plan.append
    q_address, k_address, out_address = q.data_ptr(), k.data_ptr(), out.data_ptr()
    if (q_address | out_address) % 16:
        require_aligned("qkv" if append else "q", q_address)
        require_aligned("out", out_address)
    cache = plan.pack_cache(k_address, v.data_ptr() or k_address, table.data_ptr(), starts_address)
    if scale is None:
        scale = plan.default_scale
    all_floats = type(scale) is type(k_scale) is type(v_scale) is type(out_scale) is float
    pack = pack_float_scales if all_floats else pack_scales
    scales = pack(_SCALES, device, scale, k_scale, v_scale, out_scale)
    stream = current_stream(device)
    memory, counters = plan.scratch.addresses(stream)
    if append:
        qkv = _PACKED_QKV.pack(q_address, require_aligned("bias", bias_address), append.sizes)
        rotated = append.allocate_q()
        q_address = rotated.data_ptr()

    params = _PARAMS.pack(
        q_address, out_address, seq_lens.data_ptr(), memory, counters, scales, plan.sizes, pointers
    )
    if append:
        rotary = params + append.rope
        append.function(cache, rotary, qkv, grid=append.grid, stream=stream, device=device, pdl=pdl)
    plan.function(cache, params + plan.rope, grid=plan.grid, stream=stream, device=device, pdl=pdl)
    return out if stats is None else (out, stats)


def generation_step(
    qkv: torch.Tensor,
    kv_cache: KvCache,
    seq_lens: torch.Tensor,
    page_table: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    layout: Layout | None = None,
    scale: Scale | None = None,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    out: torch.Tensor | None = None,
    pdl: bool = True,
    **features: Unpack[Features],
) -> Any:
    """Add the bias, rotate Q and K by `rope`, append K and V to the cache, and attend.

    It takes two launches. All other arguments, and the result, are `decode_attention`'s.

    Args:
        qkv: `[tokens, (heads + 2 * kv_heads) * head_dim]`, as the projection gives it. It is not
            changed.
        seq_lens: The lengths after this step.
        bias: One row of qkv's width and dtype.
    """
    shared: dict[str, Any] = dict(
        kv_cache=kv_cache, seq_lens=seq_lens, page_table=page_table, layout=layout,
        scale=scale, k_scale=k_scale, v_scale=v_scale, out=out, pdl=pdl, **features,
    )  # fmt: skip
    if is_traced(qkv):
        return _STEP(qkv=qkv, bias=bias, **shared)
    for name, value in (("k_scale", k_scale), ("v_scale", v_scale)):
        if not isinstance(value, torch.Tensor) and value == 0:
            raise UsageError(f"{name} must not be zero: the cache holds values divided by it")
    shared["bias"] = _Step(bias)
    return decode_attention(qkv, **shared)


def _take_tensors(features: Any) -> tuple[Any, list[torch.Tensor], tuple[Any, ...]]:
    """Return `out_scale`, the `Extras`, and all else, which chooses the plan."""
    step, stats = features.pop("bias", None), features.pop("stats", None)
    if not isinstance(step, _Step | None):
        raise UsageError("decode_attention takes no bias; generation_step does")
    features["bias"] = step and step.bias
    features["stats"] = None if isinstance(stats, bool) else stats
    extras = [
        stand_in if (given := features.pop(name, None)) is None else given
        for name, stand_in in _NO_EXTRAS.items()
    ]
    features["stats"] = stats is not None and stats is not False
    out_scale = features.pop("out_scale", None)
    return 1.0 if out_scale is None else out_scale, extras, (bool(step), tuple(features.items()))


_DECODE = CustomOp(
    decode_attention,
    "Tensor q, Tensor[] kv_cache, Tensor seq_lens",
    schema.OPTIONAL,
    schema.attention_results,
    second="stats",
)
_STEP = CustomOp(
    generation_step,
    "Tensor qkv, Tensor(a!)[] kv_cache, Tensor seq_lens",
    schema.OPTIONAL | {"Tensor": schema.OPTIONAL["Tensor"] + " bias"},
    schema.step_results,
    second="stats",
)
