"""Tells vLLM what the backend serves, and how to lay out the KV cache.

At start-up vLLM holds each layer against these answers, and refuses by name what they rule out.
Whatever is not claimed here, the base class denies.
"""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend

from .layer import FP8_CACHES, JitcacheAttention
from .metadata import StepBuilder

# The axes of [pages, heads, tokens, 2 * D], from the outermost in memory.
_MEMORY_ORDERS = {"NHD": (0, 2, 1, 3), "HND": (0, 1, 2, 3)}


class JitcacheBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_CACHES]

    # Otherwise vLLM dispatches a second custom op for each layer, which costs the host time.
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # it must be a member of vLLM's AttentionBackendEnum

    @staticmethod
    def get_impl_cls() -> type[JitcacheAttention]:
        return JitcacheAttention

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int]:
        """vLLM cuts a block of any multiple of 16 tokens into pages of one of these sizes.

        Smaller ones are left out, since vLLM may give the smallest to layers with a window.
        """
        return [16, 32, 64, 128, 256, 512, 1024]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size in (*range(32, 257, 8), 512)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return (capability.major, capability.minor) == (9, 0)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False  # some connectors read the metadata of vLLM's own backends

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        """Return the reason to refuse, if there is one."""
        if kv_cache_dtype in FP8_CACHES:
            if head_size % 16:  # V follows K in a row, and must start at a multiple of 16 bytes
                return f"an fp8 cache needs a head size that is a multiple of 16, not {head_size}"
        elif kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a {kv_cache_dtype} cache needs a {kv_cache_dtype} model, not {dtype}"
        return None

    # vLLM 0.26 asks for the cache's shape and order. Later releases give every backend this shape,
    # in an order of their own choice, and the operators take any.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        order = _MEMORY_ORDERS[get_kv_cache_layout()]
        if include_num_layers_dimension:  # the layers are then axis 0, and lie within each page
            return 1, 0, *(axis + 1 for axis in order[1:])
        return order
