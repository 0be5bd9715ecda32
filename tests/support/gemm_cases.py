"""Builds grouped GEMM inputs, with rubbish in all padding, and judges results against float64."""

from dataclasses import dataclass

import torch

from jitcache.ops import BlockFp8, Nvfp4, grouped_gemm
from support import moe_reference
from support.decode_cases import E4M3, NOWHERE
from support.decode_reference import assert_accurate, half_step

KINDS = ["fp16", "bf16", "e4m3", "block_fp8", "nvfp4", "nvfp4 weights", "nvfp4 weights, fp16"]
NVFP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
AWKWARD = [1, 0, 130, 17, 0, 64, 255]

# The tensor cores sum each 128 e4m3 products in some 14 bits.
E4M3_SUMS_ERROR = 2e-3


def real(x):
    """What a tensor of any format stands for, in float64."""
    if isinstance(x, Nvfp4):
        codes = torch.stack([x.values & 15, x.values >> 4], dim=-1).flatten(-2).long()
        values = torch.tensor(NVFP4_VALUES, dtype=torch.float64, device=codes.device)[codes]
        whole = torch.as_tensor(x.global_scale, device=codes.device).double()
        whole = whole.reshape(-1, *[1] * (codes.dim() - 1))
        return values * x.scales.double().repeat_interleave(16, -1) / whole
    if isinstance(x, BlockFp8):
        rows, k = x.values.shape[-2:]
        scales = x.scales.T if x.values.dim() == 2 else x.scales.repeat_interleave(128, 1)
        return x.values.double() * scales.repeat_interleave(128, -1)[..., :rows, :k]
    if isinstance(x, tuple):
        return torch.stack([moe_reference.real(x, expert) for expert in range(len(x.values))])
    return x.double()


def make_operand(shape, kind, unused, device):
    """Tokens of 2 dimensions or weights of 3. `unused` marks the tokens that hold rubbish."""
    values = torch.randn(shape, device=device)
    values[..., :128] *= torch.rand(*shape[:-1], 1, device=device) > 0.2
    values[unused] = torch.nan
    if kind == "nvfp4" or (kind.startswith("nvfp4") and len(shape) == 3):
        codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8, device=device)
        scales = (10 * torch.rand(*shape[:-1], -(-shape[-1] // 256) * 16, device=device) - 1).exp()
        scales[unused] = torch.nan
        whole = 500 + 500 * torch.rand(shape[0] if len(shape) == 3 else 1, device=device)
        return Nvfp4(codes, scales.clamp(max=448).to(E4M3)[..., : shape[-1] // 16], whole)
    if kind == "block_fp8":
        *experts, rows, k = (*shape[:-1], -(-shape[-1] // 128))
        scales = torch.rand((*experts, -(-rows // 128), k) if experts else (k, rows), device=device)
        (scales if experts else scales.T)[unused] = torch.nan
        return BlockFp8(values.to(E4M3), scales)
    return values.to(E4M3 if kind == "e4m3" else torch.half if "fp16" in kind else torch.bfloat16)


@dataclass
class Case:
    arguments: dict
    spans: list  # each expert's rows
    shape: tuple
    dtype: torch.dtype  # of plain PyTorch, and by default of the output


def make_case(
    counts=AWKWARD,
    features=272,
    k=352,
    kind="bf16",
    device="cuda",
    *,
    sizes="offsets",
    routed=False,
    scaled=False,
    **arguments,
):
    """`sizes` is "offsets" or "counts", and may start with "host". `features` is the output's."""
    torch.manual_seed(0)
    spans, rows = [], 0
    for count in counts:
        rows += -rows % arguments.get("token_tile", 1)
        spans.append(slice(rows, rows := rows + count))
    unused = torch.ones(rows + 5, dtype=torch.bool, device=device)
    for span in spans:
        unused[span] = False
    shape = (len(unused), features)
    if routed:
        tokens = max(rows // 3, 1)
        routes = torch.randint(tokens, unused.shape, dtype=torch.int32, device=device)
        arguments["route_map"] = routes.masked_fill(unused, NOWHERE)
        unused = torch.arange(tokens + 2, device=device) >= tokens

    w_rows = features * (2 if "gate" in arguments else 1)
    idle = torch.tensor(counts, device=device) == 0
    arguments["x"] = make_operand((len(unused), k), kind, unused, device)
    arguments["w"] = make_operand((len(counts), w_rows, k), kind, idle, device)
    numbers = torch.tensor(counts).cumsum(0) if "offsets" in sizes else torch.tensor(counts)
    arguments[sizes.split()[-1]] = numbers.tolist() if "host" in sizes else numbers.int().to(device)
    for name in ("scale", "gate_scale") if scaled else ():
        arguments[name] = (0.2 + torch.rand(len(counts), device=device)) / k**0.5
    return Case(arguments, spans, shape, torch.half if "fp16" in kind else torch.bfloat16)


def multiply(x, w, expert, arguments, dtype):
    """Plain PyTorch in `dtype`."""
    scale, gate_scale = (
        float(it[expert]) if isinstance(it := arguments.get(name, 1), torch.Tensor) else it
        for name in ("scale", "gate_scale")
    )
    y = x.to(dtype) @ w.to(dtype).T
    if gate := arguments.get("gate"):
        up, g = y.chunk(2, dim=1)[:: -1 if gate == "first" else 1]
        return scale * up * torch.nn.functional.silu(gate_scale * g)
    return scale * y


def check(case, out):
    arguments = case.arguments
    x, w = real(arguments["x"]), real(arguments["w"])
    first = arguments["x"][0] if isinstance(arguments["x"], tuple) else arguments["x"]
    values = out.values if isinstance(out, BlockFp8) else out
    result, written = real(out), torch.zeros(len(values), dtype=torch.bool)
    for expert, span in enumerate(case.spans):
        if span.start == span.stop:
            continue
        written[span] = True
        inputs = (
            x[arguments["route_map"][span]] if "route_map" in arguments else x[span],
            w[expert],
        )
        exact = multiply(*inputs, expert, arguments, torch.float64)
        if first.dtype is not E4M3:
            plain = multiply(*inputs, expert, arguments, case.dtype)
            plain = plain.to(values.dtype) if values.itemsize == 2 else plain
            assert_accurate(values[span], exact, plain.nan_to_num())
            continue
        steps = 1
        if isinstance(out, BlockFp8):
            steps = out.scales.T[span].repeat_interleave(128, 1)[:, : exact.shape[1]].double()
            largest = torch.stack([it.abs().amax(1) for it in values[span].float().split(128, 1)])
            assert (steps > 0).all() and ((largest == 448) | (largest == 0)).all()
        elif values.dtype is E4M3:
            exact = exact.clamp(-448, 448)
        rounding = (steps * half_step(exact / steps, values.dtype)).norm(dim=1)
        bound = E4M3_SUMS_ERROR * exact.norm(dim=1) + rounding
        assert ((result[span] - exact).norm(dim=1) <= bound).all()
    return written


def run(case):
    """Call the operator on a poisoned output, and check all of it."""
    arguments = case.arguments
    device, transposed = real(arguments["x"]).device, arguments.get("transpose_out")
    dtype = arguments.get("out_dtype", case.dtype)
    values = torch.full(case.shape[:: -1 if transposed else 1], torch.nan, device=device).to(dtype)
    out, seen = values, values.T if transposed else values
    if dtype is E4M3 and isinstance(arguments["x"], BlockFp8):
        scales = torch.full((-(-case.shape[1] // 128), case.shape[0]), torch.nan, device=device)
        out, seen = BlockFp8(out, scales), BlockFp8(seen, scales)

    grouped_gemm(**arguments, out=out)

    written = check(case, seen)
    assert (values.T if transposed else values).float()[~written].isnan().all()
    assert not isinstance(out, BlockFp8) or out.scales.T[~written].isnan().all()
    return values
