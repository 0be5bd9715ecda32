"""Tells vLLM what each backend serves, and how to lay out the KV cache.

At start-up vLLM holds each layer against these answers, and refuses by name what they rule out.
Whatever is not claimed here, the base class denies.
"""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend

from .latent import (
    JitcacheLatentAttention,
    JitcacheSparseAttention,
    LatentStepBuilder,
    SparseStepBuilder,
)
from .layer import FP8_CACHES, JitcacheAttention
from .metadata import StepBuilder

# The axes of [pages, heads, tokens, 2 * D], from the outermost in memory.
_MEMORY_ORDERS = {"NHD": (0, 2, 1, 3), "HND": (0, 1, 2, 3)}
# The caches that hold 16-bit values, which must be of the model's type.
_MODEL_DTYPES = {"float16": "float16", "bfloat16": "bfloat16", "fp8_ds_mla": "bfloat16"}


class _Backend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # it must be a member of vLLM's AttentionBackendEnum

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int]:
        """vLLM cuts a block of any multiple of 16 tokens into pages of one of these sizes.

        Smaller ones are left out, since vLLM may give the smallest to layers with a window.
        """
        return [16, 32, 64, 128, 256, 512, 1024]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return (capability.major, capability.minor) == (9, 0)

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False  # some connectors read the metadata of vLLM's own backends

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        """Return the reason to refuse, if there is one."""
        if kv_cache_dtype in FP8_CACHES and head_size % 16:  # V must start at 16 bytes in a row
            return f"an fp8 cache needs a head size that is a multiple of 16, not {head_size}"
        needed = _MODEL_DTYPES.get(kv_cache_dtype or "auto")
        if needed and getattr(torch, needed) != dtype:
            return f"a {kv_cache_dtype} cache needs a {needed} model, not {dtype}"
        return None


class PagedBackend(_Backend):
    # Otherwise vLLM dispatches a second custom op for each layer, which costs the host time.
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_impl_cls() -> type[JitcacheAttention]:
        return JitcacheAttention

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size in (*range(32, 257, 8), 512)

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


class LatentBackend(_Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *_Backend.supported_kv_cache_dtypes,
        "fp8_ds_mla",
    ]

    @staticmethod
    def get_impl_cls() -> type[JitcacheLatentAttention]:
        return JitcacheLatentAttention

    @staticmethod
    def get_builder_cls() -> type[LatentStepBuilder]:
        return LatentStepBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # prompts are grouped by the host's counts of queries

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        """Only vLLM 0.26 asks."""
        return num_blocks, block_size, 656 if cache_dtype_str == "fp8_ds_mla" else head_size


class SparseBackend(LatentBackend):
    @staticmethod
    def get_impl_cls() -> type[JitcacheSparseAttention]:
        return JitcacheSparseAttention

    @staticmethod
    def get_builder_cls() -> type[SparseStepBuilder]:
        return SparseStepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int]:
        return [64]  # vLLM's indexer shares the page table, and takes no other

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class JitcacheBackend(PagedBackend):
    """What the name CUSTOM stands for. It hands each layer on to the backend of its kind.

    vLLM has one name for all three. For each layer it has the named class validate the layer, and
    then loads the class that `full_cls_name` gives. So a draft model's kind may differ too.
    """

    _chosen: ClassVar[type[_Backend]] = PagedBackend

    @classmethod
    def validate_configuration(cls, *, use_mla: bool, use_sparse: bool, **others: Any) -> Any:
        latent = SparseBackend if use_sparse else LatentBackend
        cls._chosen = latent if use_mla else PagedBackend
        return cls._chosen.validate_configuration(use_mla=use_mla, use_sparse=use_sparse, **others)

    @classmethod
    def full_cls_name(cls) -> Any:
        return cls._chosen.full_cls_name()
