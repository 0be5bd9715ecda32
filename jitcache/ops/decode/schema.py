"""Decode's custom ops: their optional parameters, and the shapes of their results."""

from typing import Any

import torch

from ...errors import UsageError

OPTIONAL = {
    "Tensor": "page_table kv_starts sinks q_lens mask position_offsets indirection",
    "str": "layout rope",
    "float|Tensor": "scale k_scale v_scale out_scale",
    "SymInt": "window cyclic_window sink_tokens max_q",
    "float": "softcap",
    "bool": "stats position_shift pdl",
    "ScalarType": "out_dtype",
}


def attention_results(q: torch.Tensor, **call: Any) -> list[torch.Tensor]:
    return with_stats(q.new_empty(q.shape, dtype=call["out_dtype"]), call["stats"])


def step_results(qkv: torch.Tensor, **call: Any) -> list[torch.Tensor]:
    k = call["kv_cache"][0]
    if qkv.dim() != 2 or k.dim() < 4:
        raise UsageError(
            f"qkv needs 2 dimensions and kv_cache 4 or 5, not {qkv.dim()} and {k.dim()}"
        )
    kv_heads, head_dim = k.shape[-2 if call["layout"] == "NHD" else -3], k.shape[-1]
    shape = (qkv.shape[0], qkv.shape[-1] // head_dim - 2 * kv_heads, head_dim)
    if shape[1] < 1:
        raise UsageError(f"qkv has no room for Q beside {kv_heads} KV heads: is layout right?")
    return with_stats(qkv.new_empty(shape, dtype=call["out_dtype"]), call["stats"])


def with_stats(out: torch.Tensor, wanted: bool | None) -> list[torch.Tensor]:
    return [out, out.new_empty((*out.shape[:-1], 2), dtype=torch.float32)] if wanted else [out]
