"""Routing: each token's experts and their weights, from the router's logits."""

from typing import Annotated, Literal, NamedTuple

from ...errors import UsageError
from ...runtime.layout import Layout
from ..host import Build, Call, ModelShard, Operator, Problem, Result, ShippedKernel
from ..host.checks import DTYPES_16BIT, dtype_among, integer, require_integer
from ..host.kinds import Boolean, Dense, Integer, Outs, Pdl, Scale, Tensor
from ..host.shipped import AMPERE_OR_LATER
from ..host.structs import DIVISOR, SCALE
from ..host.symbols import ceil_div

_WARP_SIZE = 32
MAX_EXPERTS = 1024
MAX_TOP_K = MAX_GROUPS = _WARP_SIZE

ROUTE = ShippedKernel(
    "moe/route.cu",
    "jc::route::route<{dtype}, {per_lane}>",
    AMPERE_OR_LATER,
    name="route",
    constants={"block": "jc::route::threads"},
)

PARAMS = Layout(
    "jc::route::Params",
    **dict.fromkeys(("logits", "bias", "weights", "experts"), "pointer"),
    logits_stride="int64",
    scale=SCALE,
    group_size=DIVISOR,
    **dict.fromkeys(("tokens", "expert_count", "top_k", "groups", "top_groups"), "int32"),
    **dict.fromkeys(("sigmoid", "renormalize"), "int32"),
)


class Routing(NamedTuple):
    """Each token's experts, the best first."""

    weights: Tensor  # float32 [tokens, top_k]
    experts: Tensor  # int32 [tokens, top_k]


def _candidates(problem: Problem, arch: str) -> list[Build]:
    """`per_lane` is the experts that one thread holds, a power of two."""
    dtype = dtype_among("the logits' dtype", problem["dtype"], *DTYPES_16BIT, "float32")
    experts = integer("the number of experts", problem["experts"], 1, MAX_EXPERTS)
    per_lane = 1 << (ceil_div(experts, _WARP_SIZE) - 1).bit_length()
    return [Build(ROUTE, {"dtype": dtype, "per_lane": per_lane})]


def _model_rows(model: ModelShard) -> list[Problem]:
    """The engines keep their own routers. Some models work out the logits in float32."""
    if not model.experts or model.engine != "direct":
        return []
    return [{"dtype": it, "experts": model.experts.count} for it in (model.dtype, "float32")]


def _results(call: Call) -> list[Result]:
    shape = (*call.logits.shape[:1], call.top_k)
    return [Result("out's weights", shape, "float32"), Result("out's experts", shape, "int32")]


def _check_groups(call: Call, expert_count: int) -> tuple[int, int]:
    """Return the groups, and how many of them stay."""
    if (call.groups is None) != (call.top_groups is None):
        raise UsageError("groups and top_groups go together: give both or neither")
    groups, top_groups = int(call.groups or 1), int(call.top_groups or 1)
    require_integer("top_groups", top_groups, 1, groups)
    if expert_count % groups:
        raise UsageError(f"groups must divide the {expert_count} experts, and {groups} does not")
    if call.bias and top_groups < groups == expert_count:
        raise UsageError("with a bias a group scores its two best experts, so groups must have two")
    if call.top_k > (eligible := top_groups * expert_count // groups):
        raise UsageError(f"top_k is {call.top_k}, but only {eligible} experts can be chosen")
    return groups, top_groups


def _plan(call: Call) -> None:
    logits = call.logits
    logits.require(logits.rank == 2, "be [tokens, experts]")
    logits.vary(0)
    logits.require_dense_rows()
    tokens, expert_count = logits.shape[0], int(logits.shape[1])
    logits.require(tokens < 2**31, "have under 2^31 tokens")
    build = call.choose(dtype=logits.dtype, experts=expert_count)
    groups, top_groups = _check_groups(call, expert_count)
    call.check_shapes(experts=expert_count)
    weights, experts = call.results()
    weights.require_contiguous()
    experts.require_contiguous()

    kernel = call.load(build)
    params = call.fill(
        PARAMS,
        weights=weights,
        experts=experts,
        logits_stride=logits.strides[0],
        group_size=expert_count // groups,
        tokens=tokens,
        expert_count=expert_count,
        groups=groups,
        top_groups=top_groups,
        sigmoid=call.scoring == "sigmoid",
    )
    call.launch(kernel, params, grid=ceil_div(tokens, kernel.constants["block"] // _WARP_SIZE))


@Operator(
    plan=_plan,
    results=_results,
    returns=Routing,
    candidates=_candidates,
    required=("dtype", "experts"),
    for_model=_model_rows,
).declare
def route(
    logits: Tensor,
    top_k: Annotated[int, Integer(1, MAX_TOP_K)],
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    bias: Annotated[Tensor, Dense("float32", "experts")] | None = None,
    groups: Annotated[int, Integer(1, MAX_GROUPS)] | None = None,
    top_groups: Annotated[int, Integer(1, MAX_GROUPS)] | None = None,
    renormalize: Annotated[bool, Boolean(True)] = True,
    scale: Scale = 1.0,
    out: Outs | None = None,
    pdl: Pdl = True,
) -> Routing:
    """Choose each token's `top_k` experts, and their weights. See docs/route.md.

    A tie goes to the lower index. A row's experts are valid and distinct, even if it holds NaN.

    Args:
        logits: float16, bfloat16 or float32 `[tokens, experts]`, with up to 1,024 experts.
        top_k: The experts of each token, up to 32.
        scoring: The scores are the softmax over all experts, or the sigmoid of each.
        bias: float32 `[experts]`: added to the scores to choose the experts, and not to weigh them.
        groups: Divides the experts into this many groups of consecutive ones. A group scores its
            best expert, or with a bias the sum of its two best.
        top_groups: Experts are chosen from this many best groups.
        renormalize: Divide a token's weights by their sum.
        scale: Multiplies the weights: a number, or one float32 on the GPU.
        out: (weights, experts) to write to.
        pdl: Let the kernel set itself up while the one before it finishes.

    Returns:
        float32 weights and int32 experts, each `[tokens, top_k]`, the best first.
    """
