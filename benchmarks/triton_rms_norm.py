"""examples/rms_norm.cu in Triton, with as many candidates, for benchmarks/autotune.py."""

import triton
import triton.language as tl

CONFIGS = [
    triton.Config({"STEP": 32 * warps * width}, num_warps=warps)
    for warps in (8, 1, 2, 4, 16, 32)
    for width in (1, 2, 4, 8)
]


@triton.autotune(CONFIGS, key=["columns"])
@triton.jit
def rms_norm(y, x, weight, columns, STEP: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * columns
    squares = tl.zeros([STEP], tl.float32)
    for start in range(0, columns, STEP):
        at = start + tl.arange(0, STEP)
        values = tl.load(x + row + at, at < columns, 0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / columns + 1e-6)
    for start in range(0, columns, STEP):
        at = start + tl.arange(0, STEP)
        values = tl.load(x + row + at, at < columns).to(tl.float32)
        weights = tl.load(weight + at, at < columns).to(tl.float32)
        tl.store(y + row + at, (values * scale * weights).to(y.dtype.element_ty), at < columns)
