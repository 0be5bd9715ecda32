"""The ways in which a sweep runs a model. Each returns the results that are not at padding."""

import inspect

import torch
from transformers import PreTrainedModel

from jitcache import Error

from .small import WINDOW

TOKENS = 2 * WINDOW + 5
PADDING = {"none": slice(0), "left": slice(6), "right": slice(-7, None), "between": slice(9, 12)}


def runs_of(model):
    """Yield a name and a function of the model. Those that eager attention fails are left out."""
    for padding in PADDING:
        yield f"padding: {padding}", lambda it, padding=padding: _forward(it, padding)
    yield "packed sequences", _packed
    yield "image blocks", _image_blocks
    if model.can_generate():
        for cache in ("dynamic", "static"):
            yield f"generate: {cache}", lambda it, cache=cache: _generate(it, cache)
    for path, tower in model.named_modules():
        is_part = isinstance(tower, PreTrainedModel) and tower.config is not model.config
        if is_part and not _takes(tower, "input_ids"):
            yield f"tower: {path}", lambda it, path=path: _tower(it.get_submodule(path))


def _takes(model, name):
    return name in inspect.signature(model.forward).parameters


def _batch(model, padding):
    tokens = torch.randint(10, 90, (2, TOKENS), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[1, PADDING[padding]] = 0
    return tokens.to(model.device), mask.to(model.device)


def _noise(model, *shape):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return noise.to(model.device, model.dtype)


def _inputs(model, padding):
    tokens, mask = _batch(model, padding)
    if model.main_input_name in ("input_features", "input_values") and not _takes(
        model, "input_ids"
    ):
        return _tower_inputs(model)[0]
    return {"input_ids": tokens, "attention_mask": mask}


def _forward(model, padding):
    inputs = _inputs(model, padding)
    if hasattr(model, "get_text_features"):
        return model.get_text_features(**inputs).last_hidden_state[inputs["attention_mask"] == 1]
    if _takes(model, "decoder_input_ids") and model.config.is_encoder_decoder:
        return model(**inputs, decoder_input_ids=_batch(model, padding)[0][:, 3:]).logits
    return model(**inputs).logits[inputs["attention_mask"] == 1]


def _packed(model):
    tokens, _ = _batch(model, "none")
    positions = torch.arange(TOKENS, device=model.device) % tokens.new_tensor([[12], [5]])
    assert _takes(model, "position_ids")
    return model(input_ids=tokens, position_ids=positions, use_cache=False).logits


def _image_blocks(model):
    (tokens, mask), names = _batch(model, "left"), ("mm_token_type_ids", "token_type_ids")
    types = torch.zeros_like(tokens)
    types[:, 8:15] = 1
    name = next(it for it in names if _takes(model, it) and hasattr(model.config, "vision_config"))
    return model(input_ids=tokens, attention_mask=mask, **{name: types}).logits[mask == 1]


def _generate(model, cache):
    """The new tokens are forced, so that a near tie cannot part two runs."""
    result = model.generate(
        **_inputs(model, "left"), max_new_tokens=5, num_beams=1, do_sample=False,
        cache_implementation=cache, disable_compile=True, forced_eos_token_id=None,
        prefix_allowed_tokens_fn=lambda row, tokens: [20 + len(tokens) % 50],
        return_dict_in_generate=True, output_logits=True,
    )  # fmt: skip
    return torch.stack(result.logits)


def _tower(tower):
    """Take the first of the usual inputs that has the right shape."""
    failure = TypeError("it takes none of the usual inputs")
    for inputs in _tower_inputs(tower):
        try:
            result = tower(**inputs)
        except Error:
            raise
        except Exception as error:
            failure = error
        else:
            return result if isinstance(result, torch.Tensor) else result[0]
    raise failure


def _tower_inputs(tower):
    def size(*names, default):
        value = next(filter(None, (getattr(tower.config, it, None) for it in names)), default)
        return value if isinstance(value, int) else value[0]

    first, *others = inspect.signature(tower.forward).parameters
    patch, mels = size("patch_size", default=14), size("num_mel_bins", "feature_size", default=80)
    width = size("hidden_size", "d_model", default=1)
    if grid := next((it for it in others if "grid" in it), None):
        frames = size("temporal_patch_size", default=1)
        shapes = [
            (40, 3 * frames * patch**2),
            (40, 3 * patch**2),
            (40, 3, patch, patch),
            (40, width),
        ]
        grids = {grid: torch.tensor([[1, 4, 4], [1, 4, 6]], device=tower.device)}
        return [{first: _noise(tower, *it), **grids} for it in [*shapes, (1, *shapes[2])]]
    if "pixel_position_ids" in others:
        places = torch.cartesian_prod(*[torch.arange(6, device=tower.device)] * 2)[None]
        return [{first: _noise(tower, 1, 36, 3 * patch**2), "pixel_position_ids": places}]
    if "spatial_shapes" in others:
        ones = torch.ones(1, 16, dtype=torch.int, device=tower.device)
        mask = next(it for it in others if "mask" in it)
        patches = _noise(tower, 1, 16, 3 * patch**2)
        return [{first: patches, "spatial_shapes": torch.tensor([[4, 4]]), mask: ones}]
    if first == "pixel_values":
        side = size("image_size", default=8 * patch)
        return [{first: _noise(tower, 1, 3, side, side)}]
    frames = 2 * size("max_source_positions", default=32)
    shapes = {"input_values": [(2, 8000)], "input_features": [(2, mels, frames), (2, 64, mels)]}
    return [{first: _noise(tower, *it)} for it in shapes.get(first, [(2, 16, width)])]
