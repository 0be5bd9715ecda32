"""`prefill_attention`."""

import struct
from typing import Any, Literal, Unpack

import torch

from ...errors import UsageError
from ..library import CustomOp, is_traced
from ..plans import PlanCache
from ..ragged import LENGTHS
from ..tensors import current_stream, pack_scale, require_aligned
from . import schema
from .features import Extras, Features, Scale
from .inputs import Batch
from .plan import SIZES, Plan, plan_prefill

# kernels_src/prefill/params.cuh
_PARAMS = struct.Struct(f"@128s 2P {2 * LENGTHS.size}s 104s 5P {SIZES.size}s 108x")

_NAMES = ("q", "kv", "kv's V", "out", *Batch._fields, *Extras._fields)
_INPUT_SCALES = Extras._fields[-3:]

_plans = PlanCache(plan_prefill, *_NAMES)


def prefill_attention(
    q: torch.Tensor,
    kv: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None = None,
    *,
    cu_seqlens: torch.Tensor | None = None,
    q_lens: torch.Tensor | None = None,
    cu_kv_seqlens: torch.Tensor | None = None,
    kv_lens: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    kv_starts: torch.Tensor | None = None,
    layout: Literal["NHD", "HND"] | None = None,
    kv_heads: int | None = None,
    scale: Scale | None = None,
    out: torch.Tensor | None = None,
    pdl: bool = True,
    **features: Unpack[Features],
) -> Any:
    """Attend from the last `q_len` tokens of each request to its `kv_len`; causal by default.

    The call never waits for the GPU, and can be captured in a CUDA graph and replayed with other
    lengths. docs/prefill.md has the layouts and the features.

    Args:
        q: Ragged `[tokens, heads, D]` or padded `[requests, tokens, heads, D]`. With no `kv` it is
            packed QKV, of `heads + 2 * kv_heads` heads.
        kv: A (K, V) pair or one tensor of both: ragged, padded, or a cache as decode takes it.
        cu_seqlens: int32 `[requests + 1]`: where each request starts in a ragged q.
        q_lens: int32 `[requests]`: the queries in each row of a padded q; by default all.
        cu_kv_seqlens: The same as `cu_seqlens` for ragged K and V; by default q's.
        kv_lens: The same as `q_lens` for padded or paged K and V; by default q's.
        page_table: As decode takes it.
        kv_starts: int32 `[requests]`: the left padding of K and V, which `kv_lens` does not count.
        layout: Whether K and V have `[tokens, heads, D]` ("NHD") or `[heads, tokens, D]` ("HND").
        kv_heads: Of packed QKV.
        scale: The logits' factor; `D ** -0.5` by default. A number, or one float32 on the GPU.
        out: Where to write the result, which has q's shape but V's head size.
        pdl: Let the kernel set itself up while the one before it finishes.
        features: Masks, ALiBi, soft cap, sinks, statistics and the scales of 8-bit types.

    Returns:
        The output; with `stats`, the output and the statistics.
    """
    if is_traced(q):
        return _OP(
            out, q=q, kv=kv, cu_seqlens=cu_seqlens, q_lens=q_lens, cu_kv_seqlens=cu_kv_seqlens,
            kv_lens=kv_lens, page_table=page_table, kv_starts=kv_starts, layout=layout,
            kv_heads=kv_heads, scale=scale, pdl=pdl, **features,
        )  # fmt: skip
    k, v = kv if isinstance(kv, tuple | list) and len(kv) == 2 else (kv, None)
    options: dict[str, Any] = dict(features)
    scales = {name: options.pop(name, None) for name in ("out_scale", *_INPUT_SCALES)}
    extras = _take_tensors(options, scales)
    batch = (cu_seqlens, q_lens, cu_kv_seqlens, kv_lens, page_table, kv_starts)
    tensors = _plans.complete(q, k, v, out, *batch, *extras)
    plan = _plans.get((layout, kv_heads, tuple(options.items())), tensors)

    out = plan.allocate_out() if out is None else out
    stats = plan.allocate_stats() if options.get("stats") and extras[2] is None else extras[2]
    if plan.blocks:
        at = dict(zip(_NAMES, (tensor.data_ptr() for tensor in tensors), strict=True))
        at |= {"out": out.data_ptr(), "stats": 0 if stats is None else stats.data_ptr()}
        inputs, device = plan.inputs, plan.device
        scales = {"scale": inputs.cache.head_dim**-0.5 if scale is None else scale} | scales
        stream = current_stream(device)
        params = _pack(plan, at, scales, "block_size" in options, plan.scratch.addresses(stream)[1])
        k_address = at["q" if k is None else "kv"]
        v_address = k_address if v is None else at["kv's V"]
        cache = plan.pack_cache(
            k_address + inputs.k_offset, v_address, at["page_table"], at["kv_starts"]
        )
        plan.function(cache, params, grid=plan.blocks, stream=stream, device=device, pdl=pdl)
    return out if stats is None else (out, stats)


def _take_tensors(options: dict[str, Any], scales: dict[str, Any]) -> list[Any]:
    """Take the `Extras` out, which leaves what chooses the plan."""
    mask = options.pop("mask", None)
    if mask is not None and not (isinstance(mask, tuple) and len(mask) == 2):
        raise UsageError(
            "mask must be what pack_mask returns; for the others see causal and window"
        )
    extras = [options.pop("sinks", None)]
    for name in ("alibi", "stats"):
        is_tensor = not isinstance(options.get(name), bool | None)
        extras.append(options[name] if is_tensor else None)
        if is_tensor:
            options[name] = True
    if options.get("block_size") is None:
        options.pop("block_size", None)
    block_scales = [scales[name] if "block_size" in options else None for name in _INPUT_SCALES]
    return [*extras, *(mask or (None, None)), *block_scales]


def _pack(
    plan: Plan, at: dict[str, int], scales: dict[str, Any], in_blocks: bool, counters: int
) -> bytes:
    q_lengths = (at["cu_seqlens"], at["q_lens"])
    kv_lengths = q_lengths if plan.inputs.kv_follows_q else (at["cu_kv_seqlens"], at["kv_lens"])
    packed = [
        struct.pack("@P8x", at[name])
        if in_blocks and name in _INPUT_SCALES
        else pack_scale(name, plan.device, 1.0 if value is None else value)
        for name, value in scales.items()
    ]
    return _PARAMS.pack(
        plan.encode_q(at["q"]),
        require_aligned("out", at["out"]),
        counters,
        LENGTHS.pack(*q_lengths, plan.inputs.queries.most)
        + LENGTHS.pack(*kv_lengths, plan.inputs.cache.capacity),
        b"".join(map(bytes.__add__, packed, [b"", b"", *plan.scale_blocks])),
        at["sinks"],
        at["alibi"],
        require_aligned("stats", at["stats"], 8),
        at["mask_bits"],
        at["mask_rows"],
        plan.sizes,
    )


_OP = CustomOp(prefill_attention, "Tensor q", schema.OPTIONAL, schema.results, second="stats")
