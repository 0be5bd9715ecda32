"""Latent attention (MLA), as DeepSeek, Kimi and GLM-5 have it."""

from typing import Annotated, Any

from ...host import Operator
from ...host.kinds import Flag, Out, Pdl, Scale, SecondResult, Tensor, Tensors
from ..common import LogitScale
from . import cache, config, plan


@Operator(
    plan=plan.plan,
    results=plan.results,
    candidates=config.candidates,
    required=("dtype",),
    fields=("kv_dtype",),
    for_model=cache.model_rows,
).declare
def latent_attention(
    q: Annotated[Tensor | tuple[Tensor, Tensor], Tensors("{}", "{}'s rotated part")],
    kv_cache: Tensor,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    *,
    scale: LogitScale,
    cu_seqlens: Tensor | None = None,
    indices: Tensor | None = None,
    kv_scale: Scale = 1.0,
    out: Out | None = None,
    stats: Annotated[bool | Tensor, SecondResult()] | None = None,
    lse: Flag | None = None,
    pdl: Pdl = True,
) -> Any:
    """Attend from new tokens to a latent cache that already holds them.

    A cached token has 512 latent channels and then 64 rotated ones. K is all of them and V the
    latent ones, for every head. The call never waits for the GPU, and can be captured in a CUDA
    graph and replayed with other lengths, tables and indices.

    Args:
        q: float16 or bfloat16 `[tokens, heads, 576]`, or a pair of its 512 and 64 channels.
        kv_cache: `[pages, P, 576]` in q's dtype or float8_e4m3fn, or DeepSeek's uint8
            `[pages, P, 656]`. P is any power of two.
        seq_lens: int32 `[requests]`, new tokens included. A request of length 0 gives zeros.
        page_table: int32 `[requests, max_pages]`.
        scale: Multiplies the logits: a number, or one float32 on the GPU. It has no default, since
            it follows from the model's head size before absorption, and not from 576.
        cu_seqlens: int32 `[requests + 1]`: where each request's queries start. They are its last
            tokens, and causal. Without it, each request has one.
        indices: For sparse attention, in place of the three above: int32 `[tokens, top_k]`, each
            query's slots in the cache, with -1 anywhere for none.
        kv_scale: A value is what the cache holds, times this.
        out: Where to write the result.
        stats: True to get the softmax's (m, l) too, as `helix_merge` takes them, or a tensor to
            write them to.
        lse: Give the statistics as m + log(l), `[tokens, heads]`.
        pdl: Let the kernel set itself up while the one before it finishes.

    Returns:
        The output, `[tokens, heads, 512]`; with `stats`, also the statistics.
    """
