"""A platform on which vLLM's CUDA wheel runs with no GPU, and none of its compiled libraries.

Its layers fall back to plain PyTorch, and its Triton kernels run in Triton's interpreter. So the
scheduler, the cache manager and the model runners are those that a GPU would have.
"""

import os
import sys
from functools import cache
from types import ModuleType, SimpleNamespace

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, Platform

_NEVER_CALLED = ("silu_and_mul", "gelu_tanh_and_mul", "rotary_embedding")
# The settings that the CPU's platform would change.
_AS_ON_A_GPU = [
    ("cache_config", "block_size"),
    ("cache_config", "enable_prefix_caching"),
    ("compilation_config", "mode"),
    ("scheduler_config", "enable_chunked_prefill"),
    ("scheduler_config", "max_num_batched_tokens"),
]


class PosingAsHopper(CpuPlatform):
    capability = DeviceCapability(9, 0)

    @classmethod
    def import_kernels(cls):
        """vLLM looks these up while it starts, and the tests need none of them."""
        flash_attention = "vllm.vllm_flash_attn._vllm_fa2_C"
        sys.modules[flash_attention] = ModuleType(flash_attention)
        torch.ops._C.init_cpu_memory_env = lambda *_: None
        for name in _NEVER_CALLED:
            setattr(torch.ops._C, name, SimpleNamespace(default=None))

    @classmethod
    def check_and_update_config(cls, config):
        kept = [(part, it, getattr(getattr(config, part), it)) for part, it in _AS_ON_A_GPU]
        super().check_and_update_config(config)
        for part, name, value in kept:
            setattr(getattr(config, part), name, value)
        config.compilation_config.compile_sizes = []
        config.compilation_config.custom_ops = ["none"]
        if hasattr(config.kernel_config, "enable_jit_warmup"):  # it needs Triton's compiler
            config.kernel_config.enable_jit_warmup = False
        _mend_the_interpreter()
        family = config.model_config and config.model_config.hf_config.model_type
        if family == "gpt_oss" and not os.environ.get("JITCACHE_VLLM_EXPERTS"):
            _run_experts_in_pytorch()
        if config.model_config and config.model_config.use_mla:
            _do_without_flash_attention()

    @classmethod
    def update_block_size_for_backend(cls, config):
        Platform.update_block_size_for_backend(config)  # as on a GPU, which asks the backend

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **_):
        """Like the CUDA platform, take the user's choice only if it has no reason to refuse."""
        layer = attn_selector_config._asdict()
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(device_capability=cls.capability, **layer):
            raise ValueError(f"{selected_backend} is refused: {reasons}")
        return ".".join(backend.full_cls_name())


@cache
def _mend_the_interpreter():
    """It fails on the top-k kernel of the warm-up, and on a mask that a scalar was and-ed into."""
    from triton.runtime.interpreter import InterpreterBuilder
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.apply_top_k_top_p_triton = topk_topp_sampler.apply_top_k_top_p_pytorch
    masked_load = InterpreterBuilder.create_masked_load

    def with_boolean_mask(builder, pointers, mask, *others):
        mask.data = mask.data.astype(bool)
        return masked_load(builder, pointers, mask, *others)

    InterpreterBuilder.create_masked_load = with_boolean_mask


def _do_without_flash_attention():
    """A latent layer sets up vLLM's own code for prompts, even for a backend that needs none."""
    from vllm.model_executor.layers.attention import mla_attention

    mla_attention.get_mla_prefill_backend = lambda _: SimpleNamespace


def _run_experts_in_pytorch():
    """For a gpt-oss whose tokens all take every expert."""
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.models.gpt_oss import MLPBlock

    def forward(block, x):
        experts = next(it for it in block.modules() if hasattr(it, "w13_weight"))
        both = x @ experts.w13_weight.mT + experts.w13_bias[:, None]
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        inner = gate * (1.702 * gate).sigmoid() * (up + 1)
        results = inner @ experts.w2_weight.mT + experts.w2_bias[:, None]
        return torch.einsum("te,etd->td", block.router(x).softmax(-1), results)

    MLPBlock.forward = forward
    UnquantizedFusedMoEMethod.process_weights_after_loading = lambda *_: None
