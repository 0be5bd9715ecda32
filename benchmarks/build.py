"""The first decode call with empty caches, which is the time that a variant takes to build."""

import tempfile
import time

import torch

from .decode import Inputs, load_xqa
from .measure import in_new_process, print_table, require_gpu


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
    rows = [
        ("FlashInfer's XQA", f"{theirs:.1f}", "1.0x"),
        ("decode_attention", f"{ours:.2f}", f"{theirs / ours:.1f}x"),
    ]
    print_table(f"Building a decode variant, {gpu}", ("Kernel", "s", "Speed"), rows)
    return {"Building a decode variant, beside FlashInfer's XQA": theirs / ours}
