"""Which attention operator each engine calls for a layer, and with which options.

`prebuild --model` builds these rows. The integrations ask `fits_decode` too, so the two agree.
"""

from collections.abc import Iterator

from ..host import AttentionLayer, ModelShard, Problem
from .common import DECODE_HEAD_DIMS


def fits_decode(head_dim: int, value_dim: int) -> bool:
    """Where it is false, prefill serves the single tokens too."""
    return head_dim in DECODE_HEAD_DIMS and value_dim == head_dim


def prefill_rows(model: ModelShard) -> Iterator[Problem]:
    for layer in model.attention:
        if model.engine == "transformers":
            yield _row(model, layer)
            yield _row(model, layer) | {"mask": True}  # any batch may have padding between tokens
        elif model.engine == "direct" or layer.latent:
            cache = model.kv_dtype if layer.cached and not layer.latent else "auto"
            for kv_dtype in ("auto", cache):  # a first chunk may skip the cache
                yield _row(model, layer) | {"kv_dtype": kv_dtype}
                if model.context_parallel or layer.latent:  # the merge adds the sinks
                    yield _row(model, layer) | {"kv_dtype": kv_dtype, "stats": True, "sinks": False}


def decode_rows(model: ModelShard) -> Iterator[Problem]:
    if model.engine == "transformers":
        # The adapter turns a window into a later start, and any layer may get a single query.
        yield from (_decode_row(model, layer) | {"window": False} for layer in _decoding(model))


def step_rows(model: ModelShard) -> Iterator[Problem]:
    if model.engine == "direct":
        for layer in filter(lambda it: it.cached, _decoding(model)):
            row = _decode_row(model, layer) | {"kv_dtype": model.kv_dtype, "max_q": model.max_q}
            yield row
            if model.context_parallel:
                yield row | {"stats": True, "sinks": False}


def paged_rows(model: ModelShard) -> Iterator[Problem]:
    for layer in _paged(model):
        yield _row(model, layer) | {"kv_dtype": _paged_dtype(model)}


def append_rows(model: ModelShard) -> Iterator[Problem]:
    if _paged(model):
        yield {"dtype": model.dtype, "kv_dtype": _paged_dtype(model)}


def _decoding(model: ModelShard) -> list[AttentionLayer]:
    return [it for it in model.attention if fits_decode(it.head_dim, it.value_dim)]


def _paged(model: ModelShard) -> list[AttentionLayer]:
    return [it for it in model.attention if it.cached and not it.latent]


def _paged_dtype(model: ModelShard) -> str:
    return "auto" if model.engine == "transformers" else model.kv_dtype


def _row(model: ModelShard, layer: AttentionLayer) -> dict[str, object]:
    names = ("head_dim", "value_dim", "softcap", "sinks", "alibi")
    return {"dtype": model.dtype} | {name: getattr(layer, name) for name in names}


def _decode_row(model: ModelShard, layer: AttentionLayer) -> dict[str, object]:
    names = ("head_dim", "softcap", "sinks", "window")
    row = {"dtype": model.dtype, "group_size": layer.heads // layer.kv_heads}
    return row | {name: getattr(layer, name) for name in names}
