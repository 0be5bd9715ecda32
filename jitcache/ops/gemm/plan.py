"""All that a grouped GEMM can decide from its options and shapes alone, done once for each set."""

import struct
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from ...errors import UsageError
from ...runtime.function import Function
from ..rules import integer, require_known
from ..tensors import Spec, allocator, dense, require_one_gpu, sm_count, specialize
from ..tiles import encode_rows
from .arrange import Arrange, arranged_spec, plan_arrange
from .config import GEMM, MOST_EXPERTS, choose_config
from .formats import BLOCK, blocks, check_block_scales, check_nvfp4

SIZES = struct.Struct("@5q 11i")  # Params from `x_stride` to `stores_by_tma`

_MOST_ROWS = 2**25
_OUT_TILE_ROWS = 16


class Options(NamedTuple):
    format: str
    cumulative: bool
    token_tile: int
    gate: str | None
    out_dtype: torch.dtype | None
    transpose_out: bool
    orientation: str | None


class Tensors(NamedTuple):
    x: Spec
    w: Spec
    out: Spec | None
    sizes: Spec | None
    route_map: Spec | None
    x_scales: Spec | None
    w_scales: Spec | None
    out_scales: Spec | None


class Plan(NamedTuple):
    function: Function
    device: int
    experts: int
    rows: int
    blocks: int
    cluster: int | None
    arrange: Arrange | None
    encode_maps: Callable[[int, int, int, int], bytes]  # from x, w, w's scales and out
    allocate_out: Callable[[], torch.Tensor]
    allocate_scales: Callable[[], torch.Tensor] | None
    sizes: tuple[bytes, bytes]  # for direct stores, and for an `out` that is aligned for TMA


def plan_gemm(options: Options, *specs: Spec) -> Plan:
    it = Tensors(*specs)
    nvfp4 = options.format == "nvfp4"
    _check_inputs(it, nvfp4)
    x, w = arranged_spec(it.x, it.x_scales) if nvfp4 else it.x, it.w
    experts, w_rows, _ = w.shape
    rows = _count_rows(it, experts)
    features, up_row, gate_row = _split_gate(w, options)
    config = choose_config(
        options._asdict()
        | {"dtype": x.dtype, "out_dtype": options.out_dtype or (it.out and it.out.dtype)}
        | {"routed": bool(it.route_map), "gated": bool(options.gate)},
        mean_tokens=_mean_tokens(rows, experts, options.token_tile),
    )

    dtype, order = getattr(torch, config.out_dtype), -1 if options.transpose_out else 1
    given = it.out or dense("out", (rows, features)[::order], dtype, x.device)
    given.require_shape(dtype, *(rows, features)[::order])
    given.require_no_overlap()
    out = given.select(*(0, 1)[::order])
    out_scales = _out_scales(it, out, options.format)
    require_one_gpu(*it)

    function = specialize(GEMM, x.device, vars(config))
    pair = function.cubin.constants["pair"]
    by_tma = out.strides[1] == 1 and out.strides[0] * dtype.itemsize % 16 == 0
    by_tma &= features * dtype.itemsize % 16 == 0 and "TokensOnN" not in config.features
    sizes = partial(
        SIZES.pack,
        x.strides[0] * x.dtype.itemsize,
        *out.strides,
        it.x_scales.strides[0] if it.x_scales else 0,
        out_scales.strides[0] if out_scales else 0,
        *(experts, options.cumulative, options.token_tile),
        *(rows, x.shape[0], features, x.shape[1], up_row, gate_row, blocks(w_rows)),
    )

    @lru_cache(maxsize=1024)
    def encode_maps(x_at: int, w_at: int, w_scales_at: int, out_at: int) -> bytes:
        nvfp4_scales = it.w_scales if nvfp4 else None
        maps = (
            not it.route_map and encode_rows(x, config.tokens, x_at, 128),
            encode_rows(_as_bytes(w), BLOCK, w_at, 128, 128 if nvfp4_scales else 256),
            nvfp4_scales and encode_rows(nvfp4_scales, BLOCK, w_scales_at, 16),
            by_tma and out_at % 16 == 0 and encode_rows(out, _OUT_TILE_ROWS, out_at, 128),
        )
        return b"".join(encoded or bytes(128) for encoded in maps)

    return Plan(
        *(function, x.device, experts, rows),
        sm_count(x.device) // pair * pair if rows and features else 0,
        pair if pair > 1 else None,
        plan_arrange(it.x, it.x_scales) if nvfp4 else None,
        encode_maps,
        allocator(given),
        out_scales and allocator(out_scales),
        (sizes(False), sizes(by_tma)),
    )


def _check_inputs(it: Tensors, nvfp4: bool) -> None:
    x, w = it.x, it.w
    x.require(len(x.shape) == 2, "be [tokens, K]")
    w.require(
        len(w.shape) == 3 and 1 <= w.shape[0] <= MOST_EXPERTS,
        f"be [experts, F, K] with 1 to {MOST_EXPERTS} experts",
    )
    w.require(w.strides[2] == 1, "have K contiguous: it is [experts, F, K], as nn.Linear has it")
    if nvfp4 and it.w_scales:
        k = check_nvfp4(w, it.w_scales)
        it.w_scales.require_aligned_rows()
    else:
        k = w.shape[2]
        w.require(w.dtype is x.dtype, "have x's dtype")
    own_k = check_nvfp4(x, it.x_scales) if nvfp4 and it.x_scales else x.shape[1]
    x.require(own_k == k > 0, f"have w's K of {k}, which must not be 0")
    x.require(k * x.dtype.itemsize % 16 == 0, "have rows that are a multiple of 16 bytes")
    x.require_aligned_rows()
    w.require_aligned_rows()
    if it.x_scales and it.w_scales and not nvfp4:
        check_block_scales(x, it.x_scales)
        check_block_scales(w, it.w_scales)


def _count_rows(it: Tensors, experts: int) -> int:
    if it.sizes:
        it.sizes.require_dense(torch.int32, experts)
    rows = it.route_map or it.x
    if it.route_map:
        rows.require(len(rows.shape) == 1, "be int32 [rows]")
        rows.require_dense(torch.int32, *rows.shape)
    rows.require(rows.shape[0] <= _MOST_ROWS, f"have at most {_MOST_ROWS:,} rows")
    return rows.shape[0]


def _mean_tokens(rows: int, experts: int, token_tile: int) -> float:
    """Only the GPU knows. An expert is taken to have half a tile of padding."""
    return rows / experts - (integer("token_tile", token_tile, 1, 4096) - 1) / 2


def _split_gate(w: Spec, options: Options) -> tuple[int, int, int]:
    """Return the output's width, and the first rows of W's up half and its gate half."""
    if options.gate is None:
        return w.shape[1], 0, 0
    require_known([str(options.gate)], ("first", "second"), "gate")
    multiple = 2 * BLOCK if options.format == "block_fp8" else 2
    w.require(
        w.shape[1] % multiple == 0, f"have an F that is a multiple of {multiple}, to be gated"
    )
    half = w.shape[1] // 2
    return (half, half, 0) if options.gate == "first" else (half, 0, half)


def _out_scales(it: Tensors, out: Spec, kind: str) -> Spec | None:
    wanted = kind == "block_fp8" and out.dtype is torch.float8_e4m3fn
    if it.out and wanted != bool(it.out_scales):
        raise UsageError("out must be a BlockFp8 just where it is e4m3 and the inputs are")
    if not wanted:
        return None
    rows, features = out.shape
    scales = it.out_scales or dense("out", (blocks(features), rows), torch.float32, out.device)
    check_block_scales(out, scales)
    scales.require_no_overlap()
    return scales


def _as_bytes(spec: Spec) -> Spec:
    size = spec.dtype.itemsize
    strides = (*(stride * size for stride in spec.strides[:-1]), 1)
    shape = (*spec.shape[:-1], spec.shape[-1] * size)
    return spec._replace(shape=shape, strides=strides, dtype=torch.uint8)
