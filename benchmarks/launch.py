"""The host's cost of a launch, and of a whole decode call."""

import ctypes
from pathlib import Path

import torch
from cuda.bindings import driver

import jitcache
from jitcache.ops import decode_attention

from .decode import PAGE, Inputs, load_xqa
from .measure import Call, host_microseconds, print_table, require_gpu

SCALE_CU = Path(__file__).parent.parent / "examples/scale.cu"


def bare_launch(cubin: jitcache.Cubin, y: torch.Tensor, x: torch.Tensor) -> Call:
    """cuda-python's own launch, with everything prepared."""
    _, module = driver.cuModuleLoadData(cubin.data)
    _, function = driver.cuModuleGetFunction(module, cubin.symbol.encode())
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (y, x)]
    values = [*pointers, ctypes.c_float(2), ctypes.c_int(len(x))]
    table = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = 1, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 256, 1, 1
    launch, address = driver.cuLaunchKernelEx, ctypes.addressof(table)

    def call(keep_alive: object = (values, table)) -> object:
        return launch(config, function, address, 0)

    y.zero_()
    call()
    if not torch.equal(y, 2 * x):
        raise SystemExit("the bare launch did not run")
    return call


def launches() -> dict[str, float]:
    y, x = torch.randn(2, 256, device="cuda")
    scale = jitcache.Kernel(SCALE_CU, "scale<{T}, {BLOCK}>").specialize(T=x.dtype, BLOCK=256)
    return host_microseconds({
        "bare": bare_launch(scale.cubin, y, x),
        "bound": scale.bind(y, x, 2.0, 256, grid=1, block=256),
        "checked": lambda: scale(y, x, 2.0, 256, grid=1, block=256),
    })  # fmt: skip


def decode_calls(given_out: bool) -> dict[str, float]:
    inputs = Inputs.random([4 * PAGE] * 8, 32, 8, torch.bfloat16, "NHD")
    q, kv, lens, table = inputs.q, inputs.kv, inputs.seq_lens, inputs.table
    out = inputs.out if given_out else None
    xqa, workspace = load_xqa()
    return host_microseconds({
        "FlashInfer's XQA": lambda: xqa(q, kv, workspace, table, lens, 4 * PAGE, 0.1, out=out),
        "decode_attention": lambda: decode_attention(
            q, kv, lens, table, layout="NHD", scale=0.1, out=out
        ),
    })  # fmt: skip


def main() -> dict[str, float]:
    gpu, rows = require_gpu(), []
    for suffix, times in (
        (" launch", launches()),
        (", with `out`", decode_calls(given_out=True)),
        (", allocating", decode_calls(given_out=False)),
    ):
        peer = next(iter(times.values()))
        rows += ((name + suffix, f"{us:.2f}", f"{us / peer:.2f}x") for name, us in times.items())
    print_table(f"Host cost, {gpu}", ("Call", "us", "Cost"), rows)
    return {"A decode call on the host, beside FlashInfer's": peer / times["decode_attention"]}
