"""Reads which keys a query sees from the mask function that transformers composes.

That function is a tree of closures from `transformers.masking_utils`. Each is known here by its
qualified name, and holds its sizes in its closure. A tree with any other node is no `Pattern`.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

MaskFunction = Callable[..., Any]


class Pattern(NamedTuple):
    """A query sees the keys that pass all of these rules."""

    causal: bool = False
    window: int | None = None  # the last so many positions, its own included
    radius: int | None = None  # so many positions on each side
    chunk: int | None = None
    left_padding: torch.Tensor | None = None  # [requests]: where the first chunk starts
    sequences: torch.Tensor | None = None  # [requests, tokens]: each token's packed sequence


# For each rule: the fields of Pattern that it sets, and their names in its closure.
_RULES = {
    "bidirectional_mask_function": {},
    "sliding_window_overlay": {"window": "sliding_window"},
    "sliding_window_bidirectional_overlay": {"radius": "sliding_window"},
    "chunked_overlay": {"chunk": "chunk_size", "left_padding": "left_padding"},
    "packed_sequence_mask_function": {"sequences": "packed_sequence_mask"},
}


def find_pattern(request: dict[str, Any]) -> Pattern | None:
    """`request` holds the keywords that transformers passes to a mask implementation."""
    from transformers import masking_utils

    function = request["mask_function"]
    if function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if torch.compiler.is_compiling():  # Dynamo cannot look into a closure
        return Pattern(True, request["local_size"]) if _is_plain_window(request) else None
    fields: dict[str, Any] = {}
    return Pattern(**fields) if _read(function, fields) else None


def _read(function: MaskFunction, fields: dict[str, Any]) -> bool:
    """Add the function's rules to `fields`, and return whether all were understood."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return False
    name = function.__qualname__.partition(".")[0]
    held = inspect.getclosurevars(function).nonlocals
    if name == "and_masks":
        return all(_read(part, fields) for part in held["mask_functions"])
    if name == "remap_positions_for_packed_sequence":
        # Positions rise by one within a sequence, so only a chunk's rule is changed by this.
        return _read(held["mask_function"], fields) and "chunk" not in fields
    if name == "causal_mask_function":
        fields["causal"] = True
        return True
    rule = _RULES.get(name)
    if rule is None or rule.keys() & fields.keys():
        return False
    fields.update({field: held[variable] for field, variable in rule.items()})
    return True


def _is_plain_window(request: dict[str, Any]) -> bool:
    """A pattern laid over the window forbids the skip. So does a static cache, for one query."""
    config, size = request.get("config"), request.get("local_size")
    window, chunk = (getattr(config, it, None) for it in ("sliding_window", "attention_chunk_size"))
    if size is None or size != window or size == chunk or request.get("use_vmap"):
        return False
    causal = "allow_is_bidirectional_skip" not in request
    return causal and (bool(request.get("allow_is_causal_skip")) or bool(request["q_length"] == 1))
