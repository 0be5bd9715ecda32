"""`append_kv`: writes a step's new tokens into a paged cache."""

from typing import Annotated, Any

from ...runtime.layout import Layout
from ..host import Build, Call, Operator, Problem, ShippedKernel
from ..host.checks import DTYPES_8BIT, DTYPES_16BIT, dtype_among, unless_auto
from ..host.kinds import Pdl, Scale, Tensor, Tensors
from ..host.shipped import AMPERE_OR_LATER
from ..host.specs import Spec
from ..host.structs import DIVISOR, SCALE, divisor_fields, head_scale_fields
from ..host.symbols import ceil_div
from . import for_model
from .common import CacheOrder
from .kv_cache import HALF, PAIR, find_pages, half_fields

_PIECE = 8  # the channels of a thread

APPEND = ShippedKernel(
    "attention/append_kv.cu",
    "jc::append_kv::append<{dtype}, {kv_dtype}>",
    AMPERE_OR_LATER,
    name="append_to_slots",
    constants={"block": "jc::append_kv::threads"},
)

_SOURCE = Layout(
    source="pointer",
    token_stride="int64",
    head_stride="int64",
    cache=HALF,
    scale=SCALE,
    scale_stride="int32",
    pieces=DIVISOR,
)
PARAMS = Layout(
    "jc::append_kv::Params",
    k=_SOURCE,
    v=_SOURCE,
    slots="pointer",
    **dict.fromkeys(("slots_are_64bit", "tokens", "page_shift"), "int32"),
    heads=DIVISOR,
)


def _candidates(problem: Problem, arch: str) -> list[Build]:
    dtype = dtype_among("k's dtype", problem["dtype"], *DTYPES_16BIT)
    cached = unless_auto(problem.get("kv_dtype"), dtype)
    cached = dtype_among("kv_cache's dtype", cached, dtype, *DTYPES_8BIT)
    return [Build(APPEND, {"dtype": dtype, "kv_dtype": cached})]


def _plan(call: Call) -> None:
    k, v, slots = call.k, call.v, call.slots
    k_pages, v_pages = find_pages(call.kv_cache, call.layout, min_page=1)
    v_pages.require(v_pages.dtype == k_pages.dtype, f"have K's dtype, {k_pages.dtype}")
    k.require(k.rank == 3, "be [tokens, kv_heads, D]")
    k.vary(0)
    tokens, heads = k.shape[0], int(k_pages.shape[1])
    slots.require(slots.dtype in ("int32", "int64"), "be int32 or int64")
    slots.require_dense(slots.dtype, tokens)
    build = call.choose(dtype=k.dtype, kv_dtype=k_pages.dtype)
    halves = {
        "k": _source_fields(k, k.dtype, tokens, k_pages, call.k_scale),
        "v": _source_fields(v, k.dtype, tokens, v_pages, call.v_scale),
    }
    pieces = tokens * (heads * max(it["pieces"]["value"] for it in halves.values()))
    k.require(pieces < 2**31 - 2**10, "have under 2^34 elements")

    kernel = call.load(build)
    params = call.fill(
        PARAMS,
        **halves,
        slots_are_64bit=slots.dtype == "int64",
        tokens=tokens,
        page_shift=int(k_pages.shape[2]).bit_length() - 1,
        heads=max(heads, 1),
    )
    call.launch(kernel, params, grid=(ceil_div(pieces, kernel.constants["block"]), 2))


def _source_fields(x: Spec, dtype: str, tokens: int, pages: Spec, scale: Any) -> dict[str, Any]:
    heads, channels = int(pages.shape[1]), int(pages.shape[3])
    pages.require(channels and not channels % _PIECE, f"have a multiple of {_PIECE} channels")
    pages.require_no_overlap()
    x.require_shape(dtype, tokens, heads, channels)
    x.require_aligned_rows()
    scale, scale_stride = head_scale_fields(scale, heads)
    return {
        "source": x,
        "token_stride": x.strides[0],
        "head_stride": x.strides[1],
        "cache": half_fields(pages),
        "scale": scale,
        "scale_stride": scale_stride,
        "pieces": divisor_fields(channels // _PIECE),
    }


@Operator(
    plan=_plan,
    candidates=_candidates,
    required=("dtype",),
    fields=("kv_dtype",),
    for_model=for_model.append_rows,
).declare
def append_kv(
    k: Tensor,
    v: Tensor,
    kv_cache: Annotated[Tensor | tuple[Tensor, Tensor], Tensors(*PAIR, written=True)],
    slots: Tensor,
    *,
    layout: CacheOrder | None = None,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    pdl: Pdl = True,
) -> None:
    """Write row t of `k` and `v` to page `slots[t] // P` of the cache, at place `slots[t] % P`.

    Args:
        k: float16 or bfloat16 `[tokens, kv_heads, D]`, with any strides between its rows.
        v: Likewise.
        kv_cache: As `paged_attention` takes it, in k's dtype, int8 or float8_e4m3fn.
        slots: int32 or int64 `[tokens]`. A negative one, or one past the cache, is skipped.
        layout: As for `paged_attention`.
        k_scale: What is stored is k over this: a number, or float32 `[1]` or `[kv_heads]`.
        v_scale: Likewise.
        pdl: Let the kernel set itself up while the one before it finishes.
    """
