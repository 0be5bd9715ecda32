"""Refuses, by name, the models and the arguments that this implementation would get wrong."""

import functools
import inspect
import sys
from typing import Any, NoReturn

from ...errors import UsageError

_UNDERSTOOD = {
    "module",
    "attention_mask",
    "dropout",
    "scaling",
    "softcap",
    "sliding_window",
    "s_aux",
}
_UNDERSTOOD |= {f"{it}{end}" for it in ("query", "key", "value") for end in ("", "_states")}

# A model passes these in place of a mask, where its attention is not the eager one.
_IN_PLACE_OF_A_MASK = ("indices", "block_indices", "block_table")

_refused_keywords: dict[type, tuple[str, ...]] = {}


def refuse_own_attention(family: str, what: str) -> NoReturn:
    raise UsageError(
        f"{family} has its own attention code, which {what}. Give it another attn_implementation; "
        'a dict such as {"text_config": "jitcache"} chooses one for each part of a model'
    )


def guard_models(name: str) -> None:
    """Hold each model that is given the implementation `name` against `_check_model`.

    transformers has no hook for this, so the method by which it checks the name is wrapped.
    """
    from transformers import PreTrainedModel

    check_name = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check_name)
    def check(model: Any, requested_attention: str | None, *args: Any, **options: Any) -> Any:
        if requested_attention == name:
            _check_model(model, name)
        return check_name(model, requested_attention, *args, **options)

    PreTrainedModel.get_correct_attn_implementation = check


def _check_model(model: Any, name: str) -> None:
    if any(it.endswith("ATTENTION_CLASSES") for it in vars(sys.modules[type(model).__module__])):
        # It looks the name up in a table of its own, and so cannot even be built.
        refuse_own_attention(model.config.model_type, "cannot be replaced")
    if not model._can_set_attn_implementation():
        model.register_forward_pre_hook(functools.partial(_refuse_while_chosen, name))


def _refuse_while_chosen(name: str, model: Any, inputs: Any) -> None:
    if model.config._attn_implementation == name:
        refuse_own_attention(model.config.model_type, "cannot be replaced")


def check_call(module: Any, others: dict[str, Any]) -> None:
    """`others` are the keywords that the attention function does not name."""
    for name in refused_keywords(type(module)):
        if others.get(name) is not None:
            refuse_argument(module, f"does not take transformers' {name}")


def refuse_argument(module: Any, why: str) -> NoReturn:
    raise UsageError(f"{type(module).__name__} cannot run on jitcache's attention, which {why}")


def refused_keywords(layer: type) -> tuple[str, ...]:
    """A model's own eager function says what its attention means, and so what may not be ignored.

    All else is what the model was called with, which transformers hands down to every layer.
    """
    if layer not in _refused_keywords:
        names = {"position_bias", "sinks", *_IN_PLACE_OF_A_MASK}
        for name, function in vars(sys.modules[layer.__module__]).items():
            if "eager_attention" in name and inspect.isfunction(function):
                names |= inspect.signature(function).parameters.keys()
        _refused_keywords[layer] = tuple(sorted(names - _UNDERSTOOD))
    return _refused_keywords[layer]
