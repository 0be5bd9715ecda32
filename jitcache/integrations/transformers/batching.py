"""Continuous batching (`generate_batch`): each step is one ragged batch, with no mask.

transformers describes its paged cache by the slot of every token that a step reads, in
`read_index`, and writes, in `write_index`. Release 5.17 hands the attention function the cache
itself. In 5.27 the model first writes to the cache, and passes on a copy of all the keys.
"""

import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ...ops import append_kv, paged_attention, prefill_attention
from .refusals import refuse_argument

# By cache: the lengths and the page table of its current step, for each group of layers.
_steps: WeakKeyDictionary[Any, dict[int, tuple[torch.Tensor, torch.Tensor]]] = WeakKeyDictionary()


def admit_to_batching(name: str) -> None:
    """Make `generate_batch` run a model that has the implementation `name` as it is.

    Releases that have "paged|sdpa" switch to "paged|" + `name`, which need only be registered.
    Later ones check the name against a fixed list, in the method that is wrapped here.
    """
    from transformers import AttentionInterface
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    functions = AttentionInterface()
    if "paged|sdpa" in functions:
        AttentionInterface.register(f"paged|{name}", functools.partial(_paged, functions[name]))
        return
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_others(manager: Any, model: Any, *args: Any, **options: Any) -> None:
        if model.config._attn_implementation != name:
            switch(manager, model, *args, **options)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_others


def _paged(attend: Any, module: Any, *args: Any, **step: Any) -> Any:
    """Under this name a model makes no masks, so without the step its requests would be mixed."""
    if "read_index" not in step:
        refuse_argument(module, "was not given continuous batching's step")
    return attend(module, *args, **step)


def attend_to_step(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    step: dict[str, Any],
    options: dict[str, Any],
) -> torch.Tensor:
    """The inputs are [1, heads, tokens, D], and may end in tokens that only pad a CUDA graph."""
    q, cache, window = _ragged(q), step.get("cache"), _window_of(module)
    bounds, key_bounds = step["cu_seq_lens_q"], step["cu_seq_lens_k"]
    out: torch.Tensor
    if cache is None:
        if isinstance(key_bounds, dict):
            refuse_argument(module, "needs each layer to have read the paged cache")
        k, v = _ragged(k), _ragged(v)
    else:
        if not hasattr(cache, "key_cache"):
            refuse_argument(module, "does not know this release's paged cache")
        key_bounds = _of_layer(key_bounds, window)
        # A window's cache is a ring, in which a step overwrites keys that its first queries see.
        if not window and cache.block_size.bit_count() == 1 and step["read_index"][0].numel():
            return _attend_in_place(module, q, _ragged(k), _ragged(v), step, options).unsqueeze(0)
        k, v = cache.update(k, v, module.layer_idx, step["read_index"], step["write_index"])
    out = prefill_attention(
        q, (k, v), cu_seqlens=bounds, cu_kv_seqlens=key_bounds, window=window, **options
    )
    return out.unsqueeze(0)


def _attend_in_place(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    step: dict[str, Any],
    options: dict[str, Any],
) -> torch.Tensor:
    cache = step["cache"]
    group, layer = cache.layer_index_to_group_indices[module.layer_idx]
    if layer == 0:
        _steps.setdefault(cache, {})[group] = _page_table(step, group, cache.block_size)
    lens, table = _steps[cache][group]
    shape = -1, cache.block_size, *k.shape[1:]
    pages = cache.key_cache[layer].view(shape), cache.value_cache[layer].view(shape)
    append_kv(k, v, pages, step["write_index"][group], layout="NHD")
    out: torch.Tensor = paged_attention(
        q, pages, step["cu_seq_lens_q"], lens, table, layout="NHD", **options
    )
    return out


def _page_table(step: dict[str, Any], group: int, page: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the requests' lengths, and their pages: those of every `page`-th slot."""
    slots, bounds = step["read_index"][group], _of_layer(step["cu_seq_lens_k"], None)
    firsts = torch.arange(0, _of_layer(step["max_seqlen_k"], None), page, device=slots.device)
    places = (bounds[:-1, None] + firsts).clamp(max=len(slots) - 1)
    return bounds.diff(), (slots[places] // page).int()


def _window_of(module: Any) -> int | None:
    """The cache and the masks of transformers' own implementations go by the config, as here."""
    types = getattr(module.config, "layer_types", None)
    slides = types is None or types[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def _of_layer(value: Any, window: int | None) -> Any:
    """A model with both types of layer gets a dict of each type's lengths."""
    if not isinstance(value, dict):
        return value
    return value["sliding_attention" if window else "full_attention"]


def _ragged(x: torch.Tensor) -> torch.Tensor:
    return x[0].transpose(0, 1)
