"""Tree masks: from a speculation's drafts to the tiled bits that TensorRT-LLM's kernels read."""

from typing import Annotated, NamedTuple

from ...errors import UsageError
from ...runtime.layout import Layout
from ..host import Build, Call, Operator, Result, ShippedKernel
from ..host.checks import require_integer
from ..host.kinds import Integer, Outs, Pdl, Tensor
from ..host.shipped import AMPERE_OR_LATER
from ..host.specs import Spec
from ..host.symbols import ceil_div
from .common import MAX_DRAFTS, PerRequest

_MAX_STEP_BITS = 32768
_TILING = ("group_size", "tile_q", "tile_kv", "step_q", "step_kv")

EXPAND = ShippedKernel(
    "attention/tree_mask.cu",
    "jc::tree_mask::expand",
    AMPERE_OR_LATER,
    name="prepare_tree_mask",
    constants={"block": "jc::tree_mask::threads"},
)

PARAMS = Layout(
    "jc::tree_mask::Params",
    **dict.fromkeys(("mask", "q_lens", "kv_lens", "first_sparse"), "pointer"),
    **dict.fromkeys(("bits", "offsets", "starts"), "pointer"),
    capacity="int64",
    max_q="int32",
    **dict.fromkeys(_TILING, "uint32"),
)

_Tiling = Annotated[int, Integer(1, _MAX_STEP_BITS, schema="int")]


class TreeMask(NamedTuple):
    bits: Tensor  # uint32 [words]
    offsets: Tensor  # int64 [requests]: each one's first word; -1 where it did not fit
    starts: Tensor  # int32 [requests]: the key of each one's first column


def _step_words(call: Call) -> int:
    for name in _TILING:  # a traced call has not been checked yet
        require_integer(name, getattr(call, name), 1, _MAX_STEP_BITS)
    if call.step_q % call.tile_q or call.step_kv % call.tile_kv:
        raise UsageError("step_q and step_kv must be multiples of tile_q and tile_kv")
    bits: int = call.step_q * call.step_kv
    if bits > _MAX_STEP_BITS or bits % 32:
        raise UsageError(
            f"step_q * step_kv must be a multiple of 32 up to {_MAX_STEP_BITS:,}, not {bits:,}"
        )
    return bits // 32


def _results(call: Call) -> list[Result]:
    call.mask.require(call.mask.rank == 3, "be [requests, max_q, ceil(max_q / 32)]")
    requests, max_q, _ = call.mask.shape
    step_words = _step_words(call)
    if isinstance(call.out, tuple) and call.out and isinstance(given := call.out[0], Spec):
        is_words = given.dtype in ("uint32", "int32") and given.rank == 1
        given.require(is_words, "have uint32 or int32 [words] for its bits")
        given.vary(0)
        bits = Result("bits", given.shape, given.dtype)
    else:
        # With no `first_sparse`, the columns are the drafts and the step that they start in.
        bounded = call.first_sparse and call.max_kv_len is not None
        columns = call.max_kv_len if bounded else max_q + call.step_kv - 1
        steps = ceil_div(max_q * call.group_size, call.step_q) * ceil_div(columns, call.step_kv)
        bits = Result("bits", (requests * (steps * step_words),), "uint32")
    return [bits, Result("offsets", (requests,), "int64"), Result("starts", (requests,), "int32")]


def _plan(call: Call) -> None:
    mask = call.mask
    mask.require(
        mask.rank == 3 and 1 <= mask.shape[1] <= MAX_DRAFTS,
        f"be [requests, max_q, ceil(max_q / 32)] with max_q from 1 to {MAX_DRAFTS}",
    )
    mask.vary(0)
    requests, max_q, _ = mask.shape
    mask.require_dense("int32", requests, max_q, ceil_div(max_q, 32))
    call.check_shapes(requests=requests)
    if call.first_sparse and call.out is None and call.max_kv_len is None:
        raise UsageError("first_sparse needs out or max_kv_len, to bound the mask's size")
    bits, *_ = results = call.results()
    for spec in results:
        spec.require_contiguous()

    kernel = call.load(call.choose())
    params = call.fill(PARAMS, capacity=bits.shape[0], max_q=max_q)
    call.launch(
        kernel, params, grid=(requests, ceil_div(_step_words(call), kernel.constants["block"]))
    )


@Operator(
    plan=_plan,
    results=_results,
    returns=TreeMask,
    candidates=lambda problem, arch: [Build(EXPAND, {})],
    for_model=lambda model: [{}] if model.max_q else [],
).declare
def prepare_tree_mask(
    mask: Tensor,
    q_lens: PerRequest,
    kv_lens: PerRequest,
    first_sparse: PerRequest | None = None,
    *,
    group_size: _Tiling,
    tile_q: _Tiling,
    tile_kv: _Tiling,
    step_q: _Tiling,
    step_kv: _Tiling,
    max_kv_len: Annotated[int, Integer(0, varies=True)] | None = None,
    out: Outs | None = None,
    pdl: Pdl = True,
) -> TreeMask:
    """Expand the drafts' mask into a tiled bit mask, in one launch. See docs/tree-mask.md.

    Args:
        mask: int32 `[requests, max_q, ceil(max_q / 32)]`, as `decode_attention` takes it.
        q_lens: int32 `[requests]`: the drafts of each.
        kv_lens: int32 `[requests]`, drafts included.
        first_sparse: int32 `[requests]`: the key of the first draft; by default `kv_lens - q_lens`.
        group_size: Query heads for each KV head.
        tile_q: Rows in a tile. `tile_kv` is its columns.
        step_q: Rows in a step, a multiple of `tile_q`. Likewise `step_kv`.
        max_kv_len: Sizes the result where `first_sparse` is given and `out` is not.
        out: (bits, offsets, starts) to write to, whatever they hold. Then nothing is allocated.
        pdl: Let the kernel set itself up while the one before it finishes.
    """
