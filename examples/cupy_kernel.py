"""Your own kernel, on CuPy arrays."""

from pathlib import Path

import cupy

import jitcache

scale = jitcache.Kernel(Path(__file__).with_name("scale.cu"), "scale<{T}, {BLOCK}>")

x = cupy.arange(1000, dtype=cupy.float32)
y = cupy.empty_like(x)
scale.specialize(T=x.dtype, BLOCK=256)(y, x, 2.0, x.size, grid=4, block=256)

assert (y == 2 * x).all()
print("ok")
