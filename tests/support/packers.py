"""Quantises a matrix with each library's own code, as that library would for a checkpoint.

Each function returns the checkpoint's tensors, and what the same library says that they stand for.
"""

import sys
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

import pytest
import torch

from support import ROOT

FOLDER = ROOT / ".venv-packers"

# Their `__init__` files import whole toolkits, which today's transformers no longer suits.
_HOLLOW = ("awq", "auto_gptq", "auto_gptq.nn_modules", "modelopt.torch")
_HOLLOW += ("modelopt.torch.opt",)
_HOLLOW += tuple(f"modelopt.torch.quantization{it}" for it in ("", ".qtensor", ".backends"))


@contextmanager
def on_the_path():
    if not FOLDER.is_dir():
        pytest.skip("needs the quantising libraries that `make test` installs in .venv-packers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(FOLDER)])
        for name in _HOLLOW:
            package = ModuleType(name)
            package.__path__ = [str(FOLDER.joinpath(*name.split(".")))]
            patch.setitem(sys.modules, name, package)
        yield


def compressed_tensors(weight, preset, **changes):
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import (
        initialize_module_for_quantization,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, layer = preset_name_to_scheme(preset, ["Linear"]), _linear(weight)
    scheme.weights = scheme.weights.model_copy(update=changes)
    initialize_module_for_quantization(layer, scheme)
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
    whole = None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = whole = generate_gparam(weight.min(), weight.max())
    found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, whole)
    for parameter, values in zip((layer.weight_scale, layer.weight_zero_point), found, strict=True):
        parameter.data = values.view(parameter.shape).to(parameter.dtype)
    compress_module(layer)
    tensors = {name: it.clone() for name, it in layer.state_dict().items()}
    decompress_module(layer)
    return tensors, layer.weight.data


def awq(weight, group_size=128):
    gemm = import_module("awq.modules.linear.gemm")
    layer, scales, zeros = _on_a_grid(weight, group_size, symmetric=False)
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, group_size, scales=scales.T, zeros=zeros.T)
    real = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group_size)
    return packed.state_dict(), real.T


def gptq(weight, group_size=128, symmetric=True, act_order=False):
    import transformers.pytorch_utils  # noqa: F401  The packer takes it for granted.

    cuda = import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    (rows, k), (layer, scales, zeros) = weight.shape, _on_a_grid(weight, group_size, symmetric)
    order = torch.randperm(k) if act_order else torch.arange(k)
    layer.weight.data = layer.weight.data[:, order]
    packed = cuda.QuantLinear(4, group_size, k, rows, bias=False)
    packed.pack(layer, scales, zeros, (order // group_size).int())
    return packed.state_dict(), packed(torch.eye(k)).T


def modelopt_nvfp4(weight):
    kind = import_module("modelopt.torch.quantization.qtensor.nvfp4_tensor").NVFP4QTensor
    packed, scales, whole = kind.quantize(weight, 16)
    real = packed.dequantize(torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16})
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
    return tensors | {"input_scale": torch.ones(())}, real


def gpt_oss_mxfp4(weight):
    """Any bytes are valid, and transformers reads them. Only the weight's shape is used."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rows, k = weight.shape
    blocks = torch.randint(256, (rows, k // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 124, (rows, k // 32), dtype=torch.uint8)
    real = convert_moe_packed_tensors(blocks[None], scales[None])[0].T
    return {"blocks": blocks, "scales": scales}, real


def _linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    return layer


def _on_a_grid(weight, group_size, symmetric):
    """These two libraries pack weights that their search has already rounded."""
    groups = weight.float().unflatten(1, (-1, group_size))
    scales = (groups.abs().amax(2, keepdim=True) / 7).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else torch.randint_like(scales, 1, 16)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    return _linear(((codes - zeros) * scales).flatten(1)), scales[..., 0], zeros[..., 0]
