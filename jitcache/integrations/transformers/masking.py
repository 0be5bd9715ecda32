"""Makes a pass's `Mask`, once for all layers: lengths where they can say it, and else bits."""

from typing import Any

import torch

from ...ops import pack_mask
from ...runtime.torch_internals import assert_async
from .mask import Mask
from .patterns import Pattern, find_pattern

Options = dict[str, Any]


def make_mask(**request: Any) -> Mask:
    """Takes the keywords of transformers' `sdpa_mask`."""
    from transformers.masking_utils import causal_mask_function, sdpa_mask

    if isinstance(request.get("attention_mask"), Mask):  # `generate` has made it before the pass
        made: Mask = request["attention_mask"]
        return made
    defaults = {"q_offset": 0, "kv_offset": 0, "attention_mask": None, "device": "cpu"}
    request = {**defaults, "mask_function": causal_mask_function, **request}
    pattern = find_pattern(request)
    options = None if pattern is None else _as_lengths(pattern, request)
    if options is None:
        never_none = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        options = {"mask": pack_mask(sdpa_mask(**{**request, **never_none})[:, 0])}
    shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
    return Mask(getattr(request.get("config"), "model_type", "this model"), shape, options)


def _as_lengths(pattern: Pattern, request: dict[str, Any]) -> Options | None:
    """Return None if only a dense mask can say which keys a query sees."""
    other_kinds = (pattern.radius,) if pattern.causal else (pattern.window, pattern.chunk)
    if any(it is not None for it in other_kinds) or pattern.window == 0:
        return None
    if pattern.sequences is not None:
        return _packed(pattern, pattern.sequences, request)
    real = _real_keys(request)
    starts: torch.Tensor | None
    if real is None:
        starts = torch.zeros(request["batch_size"], dtype=torch.int32, device=request["device"])
    elif (starts := _starts_of_runs(real)) is None:
        return None
    if pattern.causal:
        return _causal(pattern, starts, request)
    lens = starts + request["kv_length"] if real is None else real.sum(1, dtype=torch.int32)
    return _bidirectional(pattern, starts, lens, request)


def _real_keys(request: dict[str, Any]) -> torch.Tensor | None:
    """Return bool [requests, keys], false at padding; or None if it is known that there is none."""
    real, first, keys = request["attention_mask"], request["kv_offset"], request["kv_length"]
    if real is None:
        return None
    real = real[:, first : first + keys]
    if real.shape[1] < keys:  # a static cache has room for more
        real = torch.nn.functional.pad(real, (0, keys - real.shape[1]))
    elif _may_wait(real) and real.all():
        return None
    expanded: torch.Tensor = real.bool().expand(request["batch_size"], -1)
    return expanded


def _starts_of_runs(real: torch.Tensor) -> torch.Tensor | None:
    """Return where each request's tokens start; None if one has padding between its tokens."""
    begun = real.cumsum(1) > 0
    unbroken = (real[:, :-1] | ~real[:, 1:] | ~begun[:, :-1]).all()
    if not _may_wait(real):
        assert_async(unbroken, "a compiled pass needs masks with no padding in between")
    elif not unbroken:
        return None
    return (~begun).sum(1, dtype=torch.int32)


def _causal(pattern: Pattern, starts: torch.Tensor, request: dict[str, Any]) -> Options | None:
    """Padding on the right needs no rule of its own, since no token sees what follows it."""
    first_key, first_query, queries = (request[it] for it in ("kv_offset", "q_offset", "q_length"))
    if pattern.chunk and pattern.left_padding is not None:
        # The kernel counts chunks from a request's first key, so start where a chunk does.
        padding = pattern.left_padding
        chunk_start = (
            padding + (first_query - padding).clamp(min=0) // pattern.chunk * pattern.chunk
        )
        if not _may_wait(starts) or (chunk_start - first_key < starts).any():
            return None
        starts = (chunk_start - first_key).int()
    end = first_query + queries - first_key
    if queries == 1 and pattern.window:  # one variant of decode then serves every layer
        starts = starts.clamp(min=end - pattern.window).int()
    lengths = {"kv_starts": starts, "kv_lens": (end - starts).clamp(min=0).int()}
    return lengths if queries == 1 else lengths | {"window": pattern.window, "chunk": pattern.chunk}


def _bidirectional(
    pattern: Pattern, starts: torch.Tensor, lens: torch.Tensor, request: dict[str, Any]
) -> Options | None:
    lengths = {"kv_starts": starts, "kv_lens": lens}
    if pattern.radius is None:
        return lengths if request["q_length"] == 1 else lengths | {"causal": False}
    if request["q_length"] != request["kv_length"] or request["q_offset"] or request["kv_offset"]:
        return None
    # The kernel lines the last query up with the last key, so both end at the last token.
    return lengths | {"q_lens": starts + lens, "window": (pattern.radius, pattern.radius)}


def _packed(pattern: Pattern, sequences: torch.Tensor, request: dict[str, Any]) -> Options | None:
    """Each sequence becomes a request of its own."""
    whole = sequences.shape == (request["batch_size"], request["kv_length"])
    if not (whole and _may_wait(sequences)) or request["q_length"] != request["kv_length"]:
        return None
    if pattern.chunk or request["attention_mask"] is not None:
        return None
    steps = sequences.diff(prepend=sequences[:, :1] - 1)
    if (steps < 0).any():  # a sequence may then be in several pieces
        return None
    (bounds,) = torch.nn.functional.pad(steps.flatten(), (0, 1), value=1).nonzero(as_tuple=True)
    window = pattern.window if pattern.radius is None else (pattern.radius, pattern.radius)
    return {"cu_seqlens": bounds.int(), "causal": pattern.causal, "window": window}


def _may_wait(tensor: torch.Tensor) -> bool:
    """Whether the host may read it, which a compiled or captured pass may not."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
