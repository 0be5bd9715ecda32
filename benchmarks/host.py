"""The host's cost of each operator's eager call beside torch's `add_`, at seen and new counts."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import torch

from jitcache import ops

from .measure import Call, burst_microseconds, print_table, require_gpu

ROUNDS, BURST = 15, 100
FIRST = 1600  # with 8 experts, all counts from here have one tile of the GEMM
MAX_COUNT = FIRST + ROUNDS * BURST
HEADS, KV_HEADS, HEAD_DIM = 8, 2, 128
E4M3 = torch.float8_e4m3fn

Case = Callable[[int], Call]
"""Prepares a call with this many tokens or requests."""


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def integers(value: int, *shape: int) -> torch.Tensor:
    return torch.full(shape, value, dtype=torch.int32, device="cuda")


def attention_cases() -> Iterator[tuple[str, Case]]:
    q, qkv = (
        normal(MAX_COUNT, HEADS, HEAD_DIM),
        normal(MAX_COUNT, (HEADS + 2 * KV_HEADS) * HEAD_DIM),
    )
    k, v = normal(2, MAX_COUNT, KV_HEADS, HEAD_DIM)
    cache, out = tuple(normal(2, 64, 16, KV_HEADS, HEAD_DIM)), torch.empty_like(q)
    lens, table = integers(16, MAX_COUNT), integers(0, MAX_COUNT, 4)
    starts = lens.new_tensor([0, 16, 32])
    sinks = torch.zeros(HEADS, device="cuda")
    features = {"window": 8, "softcap": 30.0, "sinks": sinks, "k_scale": 0.5, "v_scale": 0.25}

    def decode(n: int, function: Callable = ops.decode_attention, **options: object) -> Call:
        rows = q if function is ops.decode_attention else qkv
        return partial(function, rows[:n], cache, lens[:n], table[:n], layout="NHD", **options)

    def paged(n: int, **options: object) -> Call:
        pages = {"kv_lens": lens[:2], "page_table": table[:2], "layout": "NHD"}
        return partial(ops.prefill_attention, q[:n], cache, cu_seqlens=starts, **pages, **options)

    def any_mix(n: int, **options: object) -> Call:
        lengths = (starts, lens[:2], table[:2])
        return partial(ops.paged_attention, q[:n], cache, *lengths, layout="NHD", **options)

    def append(n: int) -> Call:
        return partial(ops.append_kv, k[:n], v[:n], cache, lens[:n], layout="NHD")

    def ragged(n: int) -> Call:
        lengths = {"cu_seqlens": starts, "cu_kv_seqlens": starts}
        return partial(ops.prefill_attention, q[:n], (k[:n], v[:n]), **lengths)

    step = partial(decode, function=ops.generation_step, rope=ops.Rope(HEAD_DIM), bias=qkv[0])
    yield "decode_attention", decode
    yield "decode_attention, with `out`", lambda n: decode(n, out=out[:n])
    yield "decode_attention, with features", partial(decode, **features)
    yield "decode_attention, with statistics", partial(decode, stats=True)
    yield "generation_step: two launches", step
    yield "generation_step, with features", partial(step, **features)
    yield "generation_step, with `out`", lambda n: step(n, out=out[:n])
    yield "prefill_attention, paged", paged
    yield "prefill_attention, with features", partial(paged, alibi=True, **features)
    yield "prefill_attention, ragged K and V", ragged
    yield "paged_attention", any_mix
    yield "paged_attention, with features", partial(any_mix, **features)
    yield "append_kv", append


def latent_cases() -> Iterator[tuple[str, Case]]:
    q, cache = normal(MAX_COUNT, HEADS, 576), normal(16, 64, 576)
    lens, table = integers(16, MAX_COUNT), integers(0, MAX_COUNT, 4)

    def attend(n: int) -> Call:
        return partial(ops.latent_attention, q[:n], cache, lens[:n], table[:n], scale=0.1)

    def append(n: int) -> Call:
        return partial(ops.append_latent, q[:n, 0, :512], q[:n, 0, 512:], cache, lens[:n])

    yield "latent_attention", attend
    yield "append_latent", append


def helper_cases() -> Iterator[tuple[str, Case]]:
    outputs, stats = normal(4, MAX_COUNT, 2, 64), torch.ones(4, MAX_COUNT, 2, 2, device="cuda")
    sinks, lens, tree = stats[0, 0, 0], integers(4, MAX_COUNT), integers(1, MAX_COUNT, 4, 1)
    tiling = {"group_size": 2, "tile_q": 32, "tile_kv": 32, "step_q": 32, "step_kv": 32}
    seen = torch.ones(1, MAX_COUNT, 256, dtype=torch.bool, device="cuda")

    def merge(n: int, **options: object) -> Call:
        return partial(ops.helix_merge, outputs[:, :n], stats[:, :n], **options)

    def tree_mask(n: int) -> Call:
        return partial(ops.prepare_tree_mask, tree[:n], lens[:n], lens[:n], **tiling)

    yield "helix_merge", merge
    yield "helix_merge, with features", partial(merge, sinks=sinks, scale=0.5, out_stats=True)
    yield "prepare_tree_mask", tree_mask
    yield "pack_mask", lambda n: partial(ops.pack_mask, seen[:, :n])
    yield "quantize_blocks", lambda n: partial(ops.quantize_blocks, outputs[:, :n], E4M3, 128)


def moe_cases() -> Iterator[tuple[str, Case]]:
    x, w = normal(MAX_COUNT, 256), normal(8, 256, 256)
    x8, w8, w4 = ops.quantize_fp8(x), ops.quantize_fp8(w), ops.quantize_nvfp4(w)
    offsets, routes = integers(16, 8).cumsum(0).int(), integers(0, MAX_COUNT)
    fused = {"gate": "first", "scale": torch.ones(8, device="cuda")}

    def gemm(n: int, weights: object = w, **options: object) -> Call:
        return partial(ops.grouped_gemm, x[:n], weights, offsets, **options)

    def gemm_in_fp8(n: int) -> Call:
        return partial(ops.grouped_gemm, ops.BlockFp8(x8.values[:n], x8.scales[:, :n]), w8, offsets)

    yield "grouped_gemm", gemm
    yield "grouped_gemm, with features", lambda n: gemm(n, route_map=routes[:n], **fused)
    yield (
        "grouped_gemm, host counts",
        lambda n: partial(ops.grouped_gemm, x[:n], w, counts=[16] * 8),
    )
    yield "grouped_gemm, FP8", gemm_in_fp8
    yield "grouped_gemm, NVFP4: two launches", partial(gemm, weights=w4)
    yield "quantize_fp8", lambda n: partial(ops.quantize_fp8, x[:n])
    yield "quantize_nvfp4, with its global scale", lambda n: partial(ops.quantize_nvfp4, x[:n], 9.0)

    weights, experts = ops.route(x[:, :8], 2)
    w_down = normal(8, 256, 128)

    def layer(n: int) -> Call:
        return partial(ops.moe, x[:n], w, w_down, weights[:n], experts[:n])

    yield "route", lambda n: partial(ops.route, x[:n, :8], 2)
    yield "moe: four launches", layer


def measure(case: Case, add: Call) -> dict[str, float]:
    """Every call of a "new" burst has a count that the operator has never been given."""
    counts, seen = count(FIRST), case(MAX_COUNT)
    seen()
    return burst_microseconds(
        {
            "add": lambda: [add] * BURST,
            "seen": lambda: [seen] * BURST,
            "new": lambda: [case(next(counts)) for _ in range(BURST)],
        },
        ROUNDS,
    )


def main() -> None:
    gpu, rows = require_gpu(), []
    add = partial(normal(256).add_, normal(256))
    for name, case in (*attention_cases(), *latent_cases(), *helper_cases(), *moe_cases()):
        add_us, seen, new = measure(case, add).values()
        cells = (f"{seen:.1f}", f"{seen / add_us:.2f}x", f"{new:.1f}", f"{new / seen:.2f}x")
        rows.append((name, f"{add_us:.1f}", *cells))
    headings = ("Call", "`add_` us", "us", "Over `add_`", "New count us", "Over a seen count")
    print_table(f"The operators' host cost, {gpu}", headings, rows)
