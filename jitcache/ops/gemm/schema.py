"""The grouped GEMM's custom op: its optional parameters, and the shapes of its results."""

from typing import Any

import torch

from ..rules import default_out_dtype
from .formats import BlockFp8, Nvfp4, blocks

OPTIONAL = {
    "SymInt[]|Tensor": "offsets counts",
    "Tensor": "route_map",
    "float|Tensor": "scale gate_scale",
    "SymInt": "token_tile",
    "str": "gate orientation",
    "bool": "transpose_out pdl",
    "ScalarType": "out_dtype",
}


def join(*tensors: torch.Tensor) -> BlockFp8 | Nvfp4:
    return BlockFp8(*tensors) if len(tensors) == 2 else Nvfp4(*tensors)


def results(**call: Any) -> list[torch.Tensor]:
    x, w = call["x"][0], call["w"][0]
    rows = (x if call["route_map"] is None else call["route_map"]).shape[0]
    features = w.shape[-2] // (2 if call["gate"] else 1)
    dtype = call["out_dtype"] or getattr(torch, default_out_dtype(x.dtype))
    out = x.new_empty((features, rows) if call["transpose_out"] else (rows, features), dtype=dtype)
    if len(call["w"]) == 2 and dtype == torch.float8_e4m3fn:
        return [out, x.new_empty((blocks(features), rows), dtype=torch.float32)]
    return [out]
