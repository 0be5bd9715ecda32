"""The time that a variant takes to build: decode's beside XQA's, and the other operators'."""

import tempfile
import time

import torch

import jitcache
from jitcache.ops.catalog import OPERATORS

from .decode import Inputs, load_xqa
from .measure import in_new_process, print_table, require_gpu

SCORE_FEATURES = {"softcap": True, "alibi": True, "mask": True}
ROWS = {
    "prefill_attention": [
        *(
            {"dtype": dtype, "head_dim": size}
            for dtype in ("bf16", "e4m3")
            for size in (64, 128, 256)
        ),
        {"dtype": "bf16", "head_dim": 128, **SCORE_FEATURES},
        {"dtype": "bf16", "head_dim": 192, "value_dim": 128, **SCORE_FEATURES},
        {"dtype": "bf16", "kv_dtype": "e4m3", "head_dim": 512, **SCORE_FEATURES},
    ],
    "latent_attention": [{"dtype": "bf16", "kv_dtype": it} for it in ("auto", "fp8_ds_mla")],
    "grouped_gemm": [
        {"dtype": "bf16"},
        {
            "dtype": "e4m3",
            "format": "block_fp8",
            "out_dtype": "e4m3",
            "routed": True,
            "gated": True,
        },
        {"dtype": "bf16", "format": "nvfp4"},
    ],
}


def longest_compile(operator: str) -> float:
    times = []
    for row in ROWS[operator]:
        for kernel, params in OPERATORS[operator].builds(row):
            before = jitcache.stats().compile_seconds
            kernel.compile(arch="sm_90a", **params)
            times.append(jitcache.stats().compile_seconds - before)
    return max(times)


def first_call(kernel: str) -> float:
    inputs = Inputs.random([4096], 32, 8, torch.bfloat16, "NHD")
    if kernel == "xqa":
        load_xqa()  # its import is not part of its build
    torch.cuda.synchronize()
    start = time.perf_counter()
    getattr(inputs, kernel)()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> dict[str, float]:
    gpu = require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        empty = {"JITCACHE_DIR": folder, "JITCACHE_BUNDLE": "", "FLASHINFER_WORKSPACE_BASE": folder}
        theirs, ours = (float(in_new_process(first_call, k, **empty)) for k in ("xqa", "ours"))
        longest = [
            (it, f"{float(in_new_process(longest_compile, it, **empty)):.1f}") for it in ROWS
        ]
    print_table("The longest compile", ("Operator", "s"), longest)
    rows = [
        ("FlashInfer's XQA", f"{theirs:.1f}", "1.0x"),
        ("decode_attention", f"{ours:.2f}", f"{theirs / ours:.1f}x"),
    ]
    print_table(f"Building a decode variant, {gpu}", ("Kernel", "s", "Speed"), rows)
    return {"Building a decode variant, beside FlashInfer's XQA": theirs / ours}
