"""RMSNorm, tuned over 24 candidates. Run it twice: the second run finds the winner stored."""

from pathlib import Path

import torch

import jitcache

RMS_NORM = jitcache.autotune(
    jitcache.Kernel(
        Path(__file__).with_name("rms_norm.cu"),
        "rms_norm<{T}, {THREADS}, {WIDTH}>",
        constants={"block": "{THREADS}"},
    ),
    [
        {"THREADS": threads, "WIDTH": width}
        for threads in (256, 32, 64, 128, 512, 1024)
        for width in (1, 2, 4, 8)
    ],
    key=("rows", "columns"),
    grid=lambda values, y, x, weight, columns: x.shape[0],
    cold_l2=True,
)


def specialize(x: torch.Tensor) -> jitcache.TunedFunction:
    rows, columns = x.shape
    bucket = 1 << (rows - 1).bit_length()  # so that not every batch size is tuned by itself
    return RMS_NORM.specialize(T=x.dtype, rows=bucket, columns=columns)


if __name__ == "__main__":
    x = torch.randn(4000, 4096, dtype=torch.bfloat16, device="cuda")
    y, weight = torch.empty_like(x), torch.rand_like(x[0])
    rms_norm = specialize(x)
    rms_norm(y, x, weight, x.shape[1])
    torch.testing.assert_close(y, torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6))
    print(rms_norm.candidate, "from", rms_norm.cubin.origin)
