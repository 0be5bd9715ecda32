"""The Helix merge: joins the attention results of context-parallel ranks."""

from typing import Annotated, Any

from ...runtime.layout import Layout
from ..host import Build, Call, Operator, Problem, Result, ShippedKernel
from ..host.checks import DTYPES_16BIT, dtype_among
from ..host.kinds import Out, Pdl, Scale, SecondResult, Tensor
from ..host.shipped import AMPERE_OR_LATER
from ..host.structs import SCALE
from ..host.symbols import ceil_div
from .common import PerHead

_MAX_RANKS = 256
_MAX_LANES = 8  # that divide the ranks
_PIECE = 8  # the channels of a thread

MERGE = ShippedKernel(
    "attention/helix.cu",
    "jc::helix::merge<{dtype}, {batch}>",
    AMPERE_OR_LATER,
    name="helix_merge",
    constants={"block": "jc::helix::threads"},
)

_STRIDES = Layout(rank="int64", token="int64", head="int64")
PARAMS = Layout(
    "jc::helix::Params",
    **dict.fromkeys(("outputs", "stats", "sinks", "out", "out_stats"), "pointer"),
    scale=SCALE,
    **dict.fromkeys(("output_strides", "stats_strides", "out_strides"), _STRIDES),
    **dict.fromkeys(("ranks", "tokens", "heads", "pieces", "lane_shift"), "uint32"),
)


def _candidates(problem: Problem, arch: str) -> list[Build]:
    """`batch` is the ranks that one thread reads at once."""
    dtype = dtype_among("the outputs' dtype", problem["dtype"], *DTYPES_16BIT)
    batches = (4, 16) if problem.get("ranks", 1) <= 16 else (16, 4)
    return [Build(MERGE, {"dtype": dtype, "batch": batch}) for batch in batches]


def _results(call: Call) -> list[Result]:
    out = Result("out", call.outputs.shape[1:], call.outputs.dtype)
    return [out, Result("out_stats", call.stats.shape[1:], "float32")] if call.out_stats else [out]


def _plan(call: Call) -> None:
    outputs, stats = call.outputs, call.stats
    outputs.require(
        outputs.rank in (3, 4), "be [ranks, tokens, heads * D] or [ranks, tokens, heads, D]"
    )
    outputs.vary(1)
    ranks, tokens = int(outputs.shape[0]), outputs.shape[1]
    outputs.require(1 <= ranks <= _MAX_RANKS, f"have 1 to {_MAX_RANKS} ranks")
    stats.require(stats.rank == 4 and stats.shape[2], f"be float32 [{ranks}, {tokens}, heads, 2]")
    outputs = outputs if outputs.rank == 4 else outputs.split_last(stats.shape[2])
    heads, pieces = outputs.shape[2], outputs.shape[3] // _PIECE
    outputs.require(
        pieces and pieces * _PIECE == outputs.shape[3],
        f"have {heads} heads whose size is a multiple of {_PIECE}",
    )
    outputs.require(tokens * (heads * pieces) < 2**31, "have under 2^34 elements for each rank")
    outputs.require_aligned_rows()
    stats.require_shape("float32", ranks, tokens, heads, 2)
    stats.require_aligned_rows(8)
    call.check_shapes(heads=heads)
    build = call.choose(dtype=outputs.dtype, ranks=ranks)
    out, *out_stats = call.results()
    out = out if out.rank == 3 else out.split_last(heads)
    out.require_aligned_rows()
    for spec in out_stats:
        spec.require_contiguous(alignment=8)

    kernel = call.load(build)
    lane_shift = (min(ceil_div(ranks, build.params["batch"]), _MAX_LANES) - 1).bit_length()
    params = call.fill(
        PARAMS,
        output_strides=_STRIDES.name_in_order(outputs.strides[:3]),
        stats_strides=_STRIDES.name_in_order(stats.strides[:3]),
        out_strides=_STRIDES.name_in_order((0, *out.strides[:2])),
        ranks=ranks,
        tokens=tokens,
        heads=heads,
        pieces=pieces,
        lane_shift=lane_shift,
    )
    threads = tokens * (heads * pieces * 2**lane_shift)
    call.launch(kernel, params, grid=ceil_div(threads, kernel.constants["block"]))


@Operator(
    plan=_plan,
    results=_results,
    candidates=_candidates,
    required=("dtype",),
    for_model=lambda model: [{"dtype": model.dtype}] if model.context_parallel else [],
).declare
def helix_merge(
    outputs: Tensor,
    stats: Tensor,
    *,
    scale: Scale = 1.0,
    sinks: PerHead | None = None,
    out: Out | None = None,
    out_stats: Annotated[bool | Tensor, SecondResult()] | None = None,
    pdl: Pdl = True,
) -> Any:
    """Join the attention of ranks that each saw a part of the history.

    Args:
        outputs: Each rank's normalised result: float16 or bfloat16 `[ranks, tokens, heads * D]` or
            `[ranks, tokens, heads, D]`. That of a rank with no weight may hold anything.
        stats: float32 `[ranks, tokens, heads, 2]`, as `decode_attention` returns them.
        scale: Multiplies the result: a number, or one float32 on the GPU.
        sinks: float32 `[heads]`: attention sinks, which the ranks must have left out.
        out: Where to write the result, which has the shape and dtype of one rank's.
        out_stats: True to get the merged statistics too, or a tensor to write them to.
        pdl: Let the kernel set itself up while the one before it finishes.

    Returns:
        The output; with `out_stats`, the output and the statistics.
    """
