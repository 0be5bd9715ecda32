"""Prefill attention, with its mask packer and its block quantiser."""

from typing import Annotated, Any, Unpack

from ...host import Operator
from ...host.kinds import Tensor, Tensors
from .. import for_model
from ..kv_cache import PAIR
from . import config, plan
from .table import PrefillOptions


@Operator(
    plan=plan.plan_prefill,
    results=plan.prefill_results,
    candidates=config.candidates,
    variants=config.variants,
    required=config.REQUIRED,
    fields=config.FIELDS,
    for_model=for_model.prefill_rows,
).declare
def prefill_attention(
    q: Tensor,
    kv: Annotated[Tensor | tuple[Tensor, Tensor], Tensors(*PAIR)] | None = None,
    **options: Unpack[PrefillOptions],
) -> Any:
    """Attend from the last `q_len` tokens of each request to its `kv_len`; causal by default.

    The call never waits for the GPU, and can be captured in a CUDA graph and replayed with other
    lengths.

    Args:
        q: Ragged `[tokens, heads, D]` or padded `[requests, tokens, heads, D]`. With no `kv` it is
            packed QKV, of `heads + 2 * kv_heads` heads.
        kv: A (K, V) pair or one tensor of both: ragged, padded, or a cache as decode takes it.
        options: The lengths, such as `cu_seqlens` for a ragged q; `page_table` and `layout`; `out`;
            the scales; and the features. docs/prefill.md has them all.

    Returns:
        The output, which has q's shape but V's head size; with `stats`, also the statistics.
    """
