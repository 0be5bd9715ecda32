"""Decode attention, and the generation step around it."""

from typing import Annotated, Any, Unpack

from ...host import Operator
from ...host.kinds import Tensor, Tensors
from .. import for_model
from ..kv_cache import PAIR
from . import config, plan
from .table import DecodeOptions, StepOptions

_Cache = Tensor | tuple[Tensor, Tensor]

DECODE = Operator(
    plan=plan.plan_decode,
    results=plan.decode_results,
    candidates=config.candidates,
    variants=config.variants,
    required=config.REQUIRED,
    fields=config.FIELDS,
    for_model=for_model.decode_rows,
)


@DECODE.declare
def decode_attention(
    q: Tensor,
    kv_cache: Annotated[_Cache, Tensors(*PAIR)],
    seq_lens: Tensor,
    page_table: Tensor | None = None,
    **options: Unpack[DecodeOptions],
) -> Any:
    """Attend from each request's new tokens to a cache that already holds them.

    The call never waits for the GPU, and can be captured in a CUDA graph and replayed with other
    lengths and tables.

    Args:
        q: float16 or bfloat16 `[tokens, heads, head_dim]`: a token for each request, or its drafts.
        kv_cache: A (K, V) pair, or one tensor of both, in q's dtype, int8 or float8_e4m3fn.
        seq_lens: int32 `[requests]`, new tokens included. A request of length 0 gives zeros.
        page_table: int32 `[requests, max_pages]`, or `[prompts, beams, 2, max_pages]` with separate
            K and V entries. None for a linear cache.
        options: `layout`, which is "NHD" for pages of `[tokens, heads, D]` and "HND" for
            `[heads, tokens, D]`; `out`; the scales; and the features. docs/decode.md has them all.

    Returns:
        The output; with `stats`, the output and the statistics.
    """


@Operator(
    plan=plan.plan_step,
    results=plan.step_results,
    candidates=config.candidates,
    variants=config.step_variants,
    required=config.REQUIRED,
    fields=config.FIELDS,
    for_model=for_model.step_rows,
).declare
def generation_step(
    qkv: Tensor,
    kv_cache: Annotated[_Cache, Tensors(*PAIR, written=True)],
    seq_lens: Tensor,
    page_table: Tensor | None = None,
    **options: Unpack[StepOptions],
) -> Any:
    """Add the bias, rotate Q and K by `rope`, append K and V to the cache, and attend.

    It takes two launches. All other arguments, and the result, are `decode_attention`'s.

    Args:
        qkv: `[tokens, (heads + 2 * kv_heads) * head_dim]`, as the projection gives it. It is not
            changed.
        seq_lens: The lengths after this step.
        options: Also `bias`, which is one row of qkv's width and dtype.
    """
