"""The attention implementation "jitcache" for Hugging Face transformers.

A model asks for its masks once in a pass, and hands them to each layer's attention. Where a request
sees one run of keys, its mask here is only the run's start and length: int32 `[2, requests, 1, 1]`,
or `[2, requests, 1, 2]` under the config's sliding window. transformers passes a tensor of four
dimensions on as it is. Any other mask is bool `[requests, 1, queries, keys]`.
"""

from collections.abc import Iterator
from typing import Any

import torch

from ...errors import UsageError
from ...ops import decode_attention, pack_mask, prefill_attention
from ...ops.attention.for_model import fits_decode
from ...runtime.torch_internals import assert_async
from .no_backward import without_backward

_REFUSED = ("position_bias", "cu_seq_lens_q", "block_table", "indices", "block_indices", "sinks")

_own_attention: dict[type, bool] = {}


def register(name: str) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    torch.compiler.assume_constant_result(_has_own_attention)  # no decorator: it imports Dynamo
    AttentionInterface.register(name, _attend)
    AttentionMaskInterface.register(name, _make_mask)


def _make_mask(**request: Any) -> Any:
    from transformers.masking_utils import causal_mask_function, sdpa_mask

    if _has_own_attention(type(request.get("config"))):
        raise UsageError(
            f"{request['config'].model_type} has its own attention code, which cannot be replaced"
        )
    sliding = _is_plain_window(request)
    if sliding or request["mask_function"] is causal_mask_function:
        runs = _find_runs(request)
        if runs is not None:
            return runs[..., None, None].expand(-1, -1, 1, 1 + sliding)
    return sdpa_mask(
        **{**request, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    )


def _has_own_attention(config: type) -> bool:
    """Such a model asks for our masks, never calls `_attend`, and misreads them in silence."""
    from transformers import PreTrainedModel

    if config not in _own_attention:
        model = next((it for it in _subclasses(PreTrainedModel) if it.config_class is config), None)
        _own_attention[config] = model is not None and not model._can_set_attn_implementation()
    return _own_attention[config]


def _subclasses(base: Any) -> Iterator[Any]:
    for child in base.__subclasses__():
        yield child
        yield from _subclasses(child)


def _is_plain_window(request: dict[str, Any]) -> bool:
    """A pattern laid over the window forbids the skip. So does a static cache, for one query."""
    config, size = request.get("config"), request.get("local_size")
    window, chunk = (getattr(config, it, None) for it in ("sliding_window", "attention_chunk_size"))
    if size is None or size != window or size == chunk or request.get("use_vmap"):
        return False
    causal = "allow_is_bidirectional_skip" not in request
    return causal and (bool(request.get("allow_is_causal_skip")) or bool(request["q_length"] == 1))


def _find_runs(request: dict[str, Any]) -> torch.Tensor | None:
    """Return the starts and lengths; None if some token follows padding that follows a token."""
    first, keys, real = request["kv_offset"], request["kv_length"], request["attention_mask"]
    if real is None:
        starts = torch.zeros(request["batch_size"], dtype=torch.int32, device=request["device"])
    else:
        real = real[:, first : first + keys]
        begun = real.cumsum(1) > 0
        starts = (~begun).sum(1)
        unbroken = (real[:, :-1] | ~real[:, 1:] | ~begun[:, :-1]).all()
        if torch.compiler.is_compiling() or _is_capturing(real):
            assert_async(unbroken, "a compiled pass needs masks with no padding in between")
        elif not unbroken:
            return None
    end = request["q_offset"] + request["q_length"] - first
    return torch.stack([starts, (end - starts).clamp(min=0)]).int()


def _is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    dropout: float = 0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """The three inputs are [requests, heads, tokens, D]. The result has the tokens first."""
    if dropout:
        raise UsageError("jitcache's attention has no dropout: call model.eval()")
    for name in _REFUSED:
        if others.get(name) is not None:
            raise UsageError(f"jitcache's attention does not take transformers' {name}")
    q, kv, mask = query.transpose(1, 2), (key, value), attention_mask
    requests, tokens, _, head_dim = q.shape
    if needs_gradient := query.requires_grad or key.requires_grad or value.requires_grad:
        q, kv = q.detach(), (key.detach(), value.detach())
    sinks = None if s_aux is None else s_aux.detach().float()
    options: Any = {"layout": "HND", "scale": scaling, "softcap": softcap, "sinks": sinks}

    if mask is None:
        causal = others.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        out = prefill_attention(
            q, kv, causal=causal, window=others.get("sliding_window"), **options
        )
    elif mask.dtype == torch.int32 and mask.shape[:3] == (2, requests, 1):
        starts, lens = mask[:, :, 0, 0].contiguous().unbind()
        options["window"] = module.config.sliding_window if mask.shape[3] == 2 else None
        if tokens == 1 and fits_decode(head_dim, value.shape[3]):
            out = decode_attention(q.squeeze(1), kv, lens, kv_starts=starts, **options).unsqueeze(1)
        else:
            out = prefill_attention(q, kv, kv_lens=lens, kv_starts=starts, **options)
    elif mask.dtype == torch.bool and mask.dim() == 4 and mask.shape[1] == 1:
        seen = mask[:, 0, :, : key.shape[2]].expand(requests, tokens, -1)
        out = prefill_attention(q, kv, mask=pack_mask(seen), **options)
    else:
        raise UsageError(
            "an attention_mask must be [requests, keys], or bool [requests, 1, queries, keys]; "
            f"it is {mask.dtype} {list(mask.shape)}"
        )
    if needs_gradient:
        out = without_backward(out, query, key, value)
    return out, None
