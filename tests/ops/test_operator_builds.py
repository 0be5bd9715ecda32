"""The operators' variants compile cleanly, which needs no GPU."""

import sys
from pathlib import Path

import pytest

from jitcache import Kernel, UsageError
from jitcache.ops.catalog import KERNELS_SRC, OPERATORS, SHIPPED
from jitcache.runtime.layout import Layout

LLAMA = {"dtype": "bfloat16", "head_dim": 128, "group_size": 4}
SCORE_FEATURES = {"softcap": True, "alibi": True, "sinks": True, "stats": True, "mask": True}
FUSED = {"routed": True, "gated": True}

ROWS = {
    "generation_step": [
        LLAMA | {"max_q": 8},
        LLAMA | {"kv_dtype": "e4m3", "window": True, "sinks": True, "softcap": True},
        {"dtype": "float16", "kv_dtype": "int8", "head_dim": 64, "group_size": 16},
        {"dtype": "float16", "head_dim": 256, "group_size": 32},
        LLAMA | {"kv_dtype": "e4m3", "head_dim": 256, "group_size": 32},
        LLAMA | {"kv_dtype": "e4m3", "head_dim": 80},
        LLAMA | {"head_dim": 512, "group_size": 8},
        LLAMA | {"kv_dtype": "e4m3", "head_dim": 512, "group_size": 16},
    ],
    "prefill_attention": [
        *({"dtype": "bfloat16", "head_dim": size} for size in (64, 128, 256, 512)),
        {"dtype": "bfloat16", "head_dim": 192, "value_dim": 128},
        {"dtype": "bfloat16", "head_dim": 128, **SCORE_FEATURES},
        {"dtype": "float16", "kv_dtype": "int8", "head_dim": 72},
        {"dtype": "e4m3", "head_dim": 128},
        {"dtype": "e4m3", "head_dim": 128, "stats": True},
        {"dtype": "e4m3", "head_dim": 128, "block_size": 128, **SCORE_FEATURES},
        {"dtype": "int8", "v_dtype": "e4m3", "head_dim": 128, "block_size": 128},
        {"dtype": "int8", "out_dtype": "int8", "head_dim": 128, "block_size": 128},
    ],
    "grouped_gemm": [
        {"dtype": "float16", "out_dtype": "float32", **FUSED},
        {"dtype": "bfloat16", "out_dtype": "e4m3", "orientation": "tokens_on_m", **FUSED},
        {"dtype": "e4m3", "format": "block_fp8", "out_dtype": "e4m3", **FUSED},
        {"dtype": "e4m3", "format": "block_fp8", "out_dtype": "e4m3", "routed": True},
        {"dtype": "e4m3", "format": "block_fp8", "routed": True},
        {"dtype": "bfloat16", "format": "nvfp4", "routed": True},
        {"dtype": "bfloat16", "format": "nvfp4"},
    ],
    "moe": [
        {"dtype": "bfloat16", "format": "mxfp4", "activation": "gpt_oss"},
        {"dtype": "float16", "format": "int4_zero_points"},
    ],
    "append_kv": [{"dtype": "bfloat16"}, {"dtype": "float16", "kv_dtype": "e4m3"}],
    "paged_attention": [
        *({"dtype": "bfloat16", "kv_dtype": "e4m3", "head_dim": size} for size in (96, 128, 192)),
        {"dtype": "bfloat16", "kv_dtype": "e4m3", "head_dim": 256, "softcap": True},
        {"dtype": "bfloat16", "head_dim": 256, "softcap": True},
        {"dtype": "bfloat16", "head_dim": 64, "sinks": True},
        {"dtype": "bfloat16", "kv_dtype": "e4m3", "head_dim": 512},
    ],
    "latent_attention": [
        {"dtype": "bfloat16"},
        {"dtype": "bfloat16", "kv_dtype": "fp8_ds_mla"},
        {"dtype": "float16", "kv_dtype": "e4m3"},
    ],
    "append_latent": [{"dtype": "bfloat16", "kv_dtype": "fp8_ds_mla"}],
    "quantize_blocks": [{"dtype": "float16", "out_dtype": "int8"}],
    "quantize_fp8": [{"dtype": "float16"}],
    "quantize_nvfp4": [{"dtype": "float16"}],
    "route": [{"dtype": "bfloat16", "experts": 128}, {"dtype": "float32", "experts": 1024}],
}


def compile_all(operator, row, arch):
    variants = OPERATORS[operator].builds(row, arch)
    cubins = [kernel.compile(arch=arch, **params) for kernel, params in variants]
    for cubin in cubins:
        assert "warning" not in cubin.log and "serialized" not in cubin.log
        assert not cubin.spill_bytes
    return cubins


@pytest.mark.parametrize(("operator", "row"), [(op, it) for op in ROWS for it in ROWS[op]], ids=str)
def test_variants_neither_spill_nor_serialise(operator, row, nvrtc, new_registry, monkeypatch):
    monkeypatch.setattr("jitcache.cache.registry._default", new_registry(nvrtc=nvrtc))
    assert {cubin.stack_bytes for cubin in compile_all(operator, row, "sm_90a")} == {0}


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_other_architectures_build(arch):
    widest = {"dtype": "float16", "head_dim": 256, "group_size": 32}
    cubins = [
        *compile_all("generation_step", LLAMA | {"kv_dtype": "e4m3", "out_dtype": "e4m3"}, arch),
        *compile_all("decode_attention", widest, arch),
        *compile_all("decode_attention", widest | {"head_dim": 512}, arch),
        *compile_all("helix_merge", {"dtype": "bfloat16"}, arch),
        *compile_all("prepare_tree_mask", {}, arch),
    ]
    assert cubins[0].constants["tma"] == (arch in ("sm_100", "sm_120"))
    limit = (227 if arch == "sm_100" else 99) * 1024
    assert all(cubin.constants.get("smem", 0) <= limit for cubin in cubins)


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_every_kernel_builds_for_the_architectures_that_it_declares(arch):
    rows = {"helix_merge": {"dtype": "float16"}} | {name: it[0] for name, it in ROWS.items()}
    builds = [
        it for name, own in OPERATORS.items() for it in own.builds(rows.get(name, LLAMA), arch)
    ]
    declared = {it.kernel.name: it for it in builds if it.kernel.archs.include(arch)}
    assert SHIPPED.keys() - declared.keys() == {
        "prefill_attention",
        "latent_attention",
        "grouped_gemm",
        "arrange_tokens",
        "moe_dispatch",
        "moe_combine",
    }
    for kernel, params in declared.values():
        assert "warning" not in kernel.compile(arch=arch, **params).log


@pytest.mark.parametrize(
    ("operator", "arch", "message"),
    [
        (
            "prefill_attention",
            "sm_80",
            r"prefill_attention needs a Hopper GPU \(sm_90a\), not sm_80",
        ),
        ("grouped_gemm", "sm_100a", "grouped_gemm needs a Hopper GPU"),
        ("quantize_fp8", "sm_75", "needs sm_80 or later, not sm_75"),
        ("generation_step", "sm_70", "needs sm_80 or later, not sm_70"),
    ],
)
def test_another_gpu_is_refused_by_name(operator, arch, message):
    with pytest.raises(UsageError, match=message):
        OPERATORS[operator].choose(ROWS[operator][0], arch)


def test_every_layout_is_its_structs():
    modules = [it for name, it in sys.modules.items() if name.startswith("jitcache.ops.")]
    values = (it for module in modules for it in vars(module).values())
    layouts = {it.name: it for it in values if isinstance(it, Layout) and it.name}
    assert {"jc::KvCache", "jc::prefill::Params", "jc::gemm::Params"} <= layouts.keys()
    sources = sorted({Path(it.template.path).relative_to(KERNELS_SRC) for it in SHIPPED.values()})
    text = "".join(f'#include "{source}"\n' for source in sources)
    text += "".join(it.assertions() for it in layouts.values()) + "__global__ void k() {}"
    assert Kernel.from_source(text, "k", include_dirs=[KERNELS_SRC]).compile(arch="sm_90a").data
