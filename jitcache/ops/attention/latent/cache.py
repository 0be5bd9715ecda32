"""The latent cache's formats, as kernels_src/attention/latent/cache.cuh reads them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ....errors import UsageError
from ....runtime.layout import Layout
from ...host import ModelShard, Problem
from ...host.checks import DTYPES_16BIT, E4M3, dtype_among, unless_auto
from ...host.specs import Spec
from ...host.structs import SCALE, scale_fields
from ..kv_cache import HALF, half_fields, require_page_size

LATENT, ROTATED = 512, 64
CHANNELS = LATENT + ROTATED

# DeepSeek's token: its size, the dtype of a cache of them, and what vLLM calls that.
SCALED_BYTES, SCALED_DTYPE, SCALED_NAME = 656, "uint8", "fp8_ds_mla"

CACHE = Layout("jc::latent::Cache", pages=HALF, page_shift="int32", scale=SCALE)


def find_types(problem: Problem, source: str) -> dict[str, str]:
    """Return the `dtype` and `kv_dtype` of a variant. `source` is what has the first."""
    dtype = dtype_among(f"{source}'s dtype", problem["dtype"], *DTYPES_16BIT)
    cached = unless_auto(problem.get("kv_dtype"), dtype)
    cached = SCALED_DTYPE if cached == SCALED_NAME else cached
    cached = dtype_among("kv_cache's dtype", cached, dtype, E4M3, SCALED_DTYPE)
    if cached == SCALED_DTYPE and dtype != "bfloat16":
        raise UsageError(
            f"{source}'s dtype must be bfloat16, which tokens of {SCALED_BYTES} bytes hold, "
            f"not {dtype}"
        )
    return {"dtype": dtype, "kv_dtype": cached}


def cache_fields(cache: Spec, scale: Spec | float) -> dict[str, Any]:
    """Check a cache, and return the values of CACHE."""
    width = SCALED_BYTES if cache.dtype == SCALED_DTYPE else CHANNELS
    cache.require(
        cache.rank == 3 and cache.shape[2] == width,
        f"be [pages, page_size, {CHANNELS}] of a float type, "
        f"or {SCALED_DTYPE} [pages, page_size, {SCALED_BYTES}]",
    )
    page = int(cache.shape[1])
    require_page_size(page, "kv_cache's page size", least=1)
    cache.require_aligned_rows()
    cache.require(cache.strides[1] == width or page == 1, "have contiguous pages")
    (pages, _, _), (page_stride, _, _) = cache.shape, cache.strides
    one_head = replace(cache, shape=(pages, 1, page, width), strides=(page_stride, 0, width, 1))
    return {
        "pages": half_fields(one_head),
        "page_shift": page.bit_length() - 1,
        "scale": scale_fields(scale),
    }


def model_rows(model: ModelShard) -> Iterator[Problem]:
    """transformers expands the latents to heads, which prefill serves."""
    for layer in model.attention:
        if not layer.latent or model.engine == "transformers":
            continue
        if (layer.latent.rank, layer.latent.rope_dim) != (LATENT, ROTATED):
            raise UsageError(
                f"latent attention takes {LATENT} latent and {ROTATED} rotated channels, "
                f"not {layer.latent.rank} and {layer.latent.rope_dim}"
            )
        yield {"dtype": model.dtype, "kv_dtype": model.kv_dtype}
