"""Prefill's custom op: its optional parameters, and the shapes of its results."""

from typing import Any

import torch

from ..decode.schema import with_stats
from ..rules import default_out_dtype

OPTIONAL = {
    "Tensor[]": "kv mask",
    "Tensor": "cu_seqlens q_lens cu_kv_seqlens kv_lens page_table kv_starts sinks",
    "str": "layout",
    "float|Tensor": "scale q_scale k_scale v_scale out_scale",
    "SymInt": "kv_heads window chunk head_offset total_heads",
    "int[3]": "block_size",
    "float": "softcap",
    "bool": "causal stats pdl",
    "bool|Tensor": "alibi",
    "ScalarType": "out_dtype",
}


def results(q: torch.Tensor, **call: Any) -> list[torch.Tensor]:
    v = call["kv"][-1] if call["kv"] else q
    shape = (*q.shape[:-2], q.shape[-2] - 2 * (call["kv_heads"] or 0), v.shape[-1])
    dtype = call["out_dtype"] or getattr(torch, default_out_dtype(q.dtype))
    return with_stats(q.new_empty(shape, dtype=dtype), call["stats"])
