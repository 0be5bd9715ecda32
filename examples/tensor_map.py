"""Your own kernel with a tensor map, by which Hopper's copy engine fetches tiles."""

from pathlib import Path

import torch

import jitcache

transpose = jitcache.Kernel(Path(__file__).with_name("transpose.cu"), "transpose<{T}, {TILE}>")

x = torch.randn(100, 200, device="cuda")
y = x.new_empty(200, 100)
tiles = jitcache.TensorMap(x, box=(32, 32), swizzle=0)  # tiles at the edges are filled with zeros
transpose.specialize(T=x.dtype, TILE=32)(y, tiles, *x.shape, grid=(7, 4), block=(32, 32))

assert torch.equal(y, x.T)
print("ok")
