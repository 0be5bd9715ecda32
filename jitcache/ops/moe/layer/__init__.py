"""A whole mixture-of-experts layer."""

from typing import Literal

from ...host import Operator, Result
from ...host.kinds import Flag, Out, Pdl, Tensor
from ..formats.operand import Weights
from . import config, plan


@Operator(
    plan=plan.plan_layer,
    results=lambda call: [Result("out", call.x.shape, call.x.dtype)],
    candidates=config.candidates,
    variants=config.variants,
    required=("dtype",),
    fields=("format", "activation"),
    for_model=config.model_rows,
).declare
def moe(
    x: Tensor,
    w_up: Weights,
    w_down: Weights,
    weights: Tensor,
    experts: Tensor,
    *,
    activation: Literal["silu", "gelu_tanh", "relu2", "gpt_oss"] | None = None,
    gate: Literal["first", "second", "alternating"] | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    weight_on_input: Flag = False,
    out: Out | None = None,
    pdl: Pdl = True,
) -> Tensor:
    """Give each token the sum over its experts of `weight * (W_down act(W_up x + b_up) + b_down)`.

    The call never waits for the GPU, and can be captured in a CUDA graph and replayed with any
    routing. See docs/moe.md.

    Args:
        x: float16 or bfloat16 `[tokens, H]`. For FP8 weights it is quantised here.
        w_up: `[E, 2 * I, H]`, or `[E, I, H]` with no gate: in x's dtype, or in a weight format.
        w_down: `[E, H, I]`, in the same format.
        weights: `[tokens, top_k]`, in float32 or x's dtype.
        experts: int32 or int64 `[tokens, top_k]`. One that is out of range adds nothing.
        activation: SiLU by default. All but "relu2" have a gate.
        gate: Which of `w_up`'s rows are the gate's: by default the first half, but for "gpt_oss"
            the even ones, which is "alternating".
        up_bias: In x's dtype, for each expert and each of `w_up`'s rows.
        down_bias: In x's dtype, `[E, H]`.
        expert_map: int32: the index in `w_up` of each of the router's experts, or -1.
        weight_on_input: The weight multiplies x, and not the expert's result.
        out: Where to write the result `[tokens, H]`. It may be x.
        pdl: Let each kernel set itself up while the one before it finishes.
    """
