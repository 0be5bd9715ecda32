"""The attention function that a model's layers call."""

from typing import Any

import torch

from ...ops import decode_attention, pack_mask, prefill_attention
from ...ops.attention.for_model import fits_decode
from .batching import attend_to_step
from .mask import Mask
from .no_backward import without_backward
from .refusals import check_call, refuse_argument


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Mask | torch.Tensor | None = None,
    dropout: float = 0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """The three inputs are [requests, heads, tokens, D]. The result has the tokens first."""
    if dropout:
        refuse_argument(module, "has no dropout: call model.eval()")
    check_call(module, others)
    q, k, v = _readable(query), _readable(key), _readable(value)
    options: dict[str, Any] = {"scale": scaling}
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux.detach().float()

    if "read_index" in others:
        out = attend_to_step(module, q, k, v, others, options)
    else:
        options |= _mask_options(module, attention_mask, q, k, others)
        out = _attend_to_batch(q, k, v, options)
    if query.requires_grad or key.requires_grad or value.requires_grad:
        out = without_backward(out, query, key, value)
    return out, None


def _readable(x: torch.Tensor) -> torch.Tensor:
    x = x.detach() if x.requires_grad else x
    return x if x.stride(-1) == 1 else x.contiguous()


def _mask_options(
    module: Any, mask: Any, q: torch.Tensor, k: torch.Tensor, others: dict[str, Any]
) -> dict[str, Any]:
    requests, _, queries, _ = q.shape
    keys, is_ours = k.shape[2], isinstance(mask, Mask)
    if others.get("cu_seq_lens_q") is not None and not (is_ours and "cu_seqlens" in mask.options):
        refuse_argument(module, "does not take transformers' cu_seq_lens_q without a packed mask")
    if is_ours:
        if mask.shape != (requests, 1, queries, keys):
            wanted = [requests, 1, queries, keys]
            refuse_argument(module, f"needs a mask of {wanted}, and got {list(mask.shape)}")
        options: dict[str, Any] = mask.options
        return options
    if mask is None:
        causal = others.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        return {"causal": causal, "window": others.get("sliding_window") if causal else None}
    if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[1] != 1:
        refuse_argument(
            module,
            "needs an attention_mask that is [requests, keys], or bool "
            f"[requests, 1, queries, keys]; it is {mask.dtype} {list(mask.shape)}",
        )
    return {"mask": pack_mask(mask[:, 0, :, :keys].expand(requests, queries, keys))}


def _attend_to_batch(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]
) -> torch.Tensor:
    out: torch.Tensor
    requests, _, queries, head_dim = q.shape
    if "cu_seqlens" in options:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        out = prefill_attention(q, (k, v), **options)
        return out.unflatten(0, (requests, queries))
    one_run = queries == 1 and "kv_lens" in options and "q_lens" not in options
    if one_run and fits_decode(head_dim, v.shape[3]):
        lens = options.pop("kv_lens")
        out = decode_attention(q.squeeze(2), (k, v), lens, layout="HND", **options)
        return out.unsqueeze(1)
    out = prefill_attention(q.transpose(1, 2), (k, v), layout="HND", **options)
    return out
