"""What the whole generation step adds to decode attention, and the int8 cache beside e4m3."""

from functools import partial

import torch

from jitcache.ops import Rope, generation_step

from .decode import E4M3, HEAD_DIM, SHAPES, Inputs, rotation
from .measure import Call, gpu_microseconds, print_table, require_gpu


def step_on(inputs: Inputs) -> Call:
    requests, heads, _ = inputs.q.shape
    width = (heads + 2 * inputs.kv[0].shape[2]) * HEAD_DIM
    qkv, bias = inputs.q.new_empty(requests + 1, width).normal_().split(requests)
    return partial(
        generation_step, qkv, inputs.kv, inputs.seq_lens, inputs.table,
        bias=bias[0], rope=Rope(HEAD_DIM), layout="NHD", out=inputs.out,
    )  # fmt: skip


def measure(shape: tuple) -> dict[str, float]:
    contenders = {}
    for name, dtype in (("bf16", torch.bfloat16), ("e4m3", E4M3), ("int8", torch.int8)):
        sets = rotation((*shape, dtype), "NHD")
        contenders[name] = [inputs.ours for inputs in sets]
        if name != "int8":
            contenders[f"{name} step"] = [step_on(inputs) for inputs in sets]
    return gpu_microseconds(contenders)


def main() -> None:
    gpu, rows = require_gpu(), []
    for lengths, heads, kv_heads in SHAPES:
        us = measure((lengths, heads, kv_heads))
        rows.append((
            len(lengths), f"{lengths[0]:,}", f"{heads}/{kv_heads}",
            *(f"{us[f'{name} step'] - us[name]:+.1f}" for name in ("bf16", "e4m3")),
            f"{us['int8'] / us['e4m3']:.2f}x",
        ))  # fmt: skip
    headings = ("Requests", "Length", "Heads", "Step, bf16 us", "Step, e4m3 us", "int8 / e4m3 time")
    print_table(f"Generation step and int8, {gpu}", headings, rows)
