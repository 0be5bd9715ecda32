"""Finds the formats of a checkpoint's experts, from what each quantising library writes."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ....errors import UsageError
from .modules import Modules

Table = Mapping[str, Any]
FormatOfLayer = Callable[[int], str]

# Older checkpoints have no `quantization_config`, but one of these files.
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
# Keys that tell the method where `quant_method` is left out.
_TELLS = {"quant_algo": "modelopt", "quantization": "modelopt", "weight_block_size": "fp8"}
_UNQUANTISED = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")
_MODELOPT_FORMATS = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), "nvfp4"),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), "channel_fp8"),
    **dict.fromkeys(("FP8_PB_WO", "fp8_pb_wo"), "block_fp8"),
}


def read_quantization(config: Table, folder: Path) -> Table:
    """Return the config's `quantization_config`, or else a side file's fields in that form."""
    for key in ("quantization_config", "compression_config"):
        if config.get(key):
            fields = _table(key, config[key])
            return _flattened(fields, next((_TELLS[it] for it in _TELLS if it in fields), None))
    for name, method in _SIDE_FILES.items():
        try:
            return _flattened(_table(name, json.loads((folder / name).read_bytes())), method)
        except FileNotFoundError:
            continue
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"cannot read {name}: {error}") from None
    return {}


def formats_of(quantization: Table, layers: range) -> tuple[set[str], set[str]]:
    """Return the formats of these layers' experts, and the reasons for which others are refused."""
    if not quantization:
        return {"plain"}, set()
    skipped = [Modules(key, quantization.get(key)) for key in _UNQUANTISED]
    quantised = [layer for layer in layers if not any(it.cover(layer) for it in skipped)]
    formats = {"plain"} if len(quantised) < len(layers) else set()
    try:
        format_of = _METHODS[_choice(quantization, "quant_method", *_METHODS)](quantization)
    except UsageError as error:
        return formats, {str(error)} if quantised else set()
    refusals = set()
    for layer in quantised:
        try:
            formats.add(format_of(layer))
        except UsageError as error:
            refusals.add(str(error))
    return formats, refusals


def _fp8(fields: Table) -> FormatOfLayer:
    _choice(fields, "fmt", None, "e4m3", "float8_e4m3fn")
    _choice(fields, "store_dtype", None, "fp8")
    _choice(fields, "expert_dtype", None, "fp8")
    blocks = _choice(fields, "weight_block_size", None, [128, 128])
    return lambda layer: "block_fp8" if blocks else "channel_fp8"


def _awq(fields: Table) -> FormatOfLayer:
    fields = {"bits": fields.get("w_bit"), "group_size": fields.get("q_group_size"), **fields}
    _choice(fields, "version", None, "gemm", "GEMM")
    _choice(fields, "format", None, "gemm")
    _choice(fields, "zero_point", None, True)
    name = _int4(fields, "bits", symmetric=False)
    return lambda layer: name


def _gptq(fields: Table) -> FormatOfLayer:
    """`dynamic` has expressions for modules that are skipped ("-:") or have other settings."""
    overrides = [
        (Modules("dynamic", [f"re:{key.removeprefix('-:').removeprefix('+:')}"]), key, changes)
        for key, changes in _table("dynamic", fields.get("dynamic") or {}).items()
    ]

    def format_of(layer: int) -> str:
        key, changes = next(((k, c) for it, k, c in overrides if it.cover(layer)), ("", {}))
        if key.startswith("-:"):
            return "plain"
        own = {**fields, **_table(key, changes)}
        _choice(own, "checkpoint_format", None, "gptq", "gptq_v2")
        if own.get("group_size") != -1 and not own.get("static_groups"):
            _choice(own, "desc_act", None, False)
        return _int4(own, "bits", symmetric=own.get("sym", True))

    return format_of


def _modelopt(fields: Table) -> FormatOfLayer:
    def format_of(own: Table) -> str:
        name = _MODELOPT_FORMATS[_choice(own, "quant_algo", *_MODELOPT_FORMATS)]
        if name == "nvfp4":
            _choice(own, "group_size", None, 16)
        return name

    if fields.get("quant_algo", "") is None:  # only the KV cache is quantised
        return lambda layer: "plain"
    if fields.get("quant_algo") != "MIXED_PRECISION":
        return lambda layer: format_of(fields)
    by_settings: dict[str, list[str]] = {}  # it may list each projection of each expert
    for name, own in _table("quantized_layers", fields.get("quantized_layers")).items():
        by_settings.setdefault(json.dumps(_table(name, own)), []).append(name)
    groups = [(Modules("quantized_layers", it), json.loads(own)) for own, it in by_settings.items()]
    return lambda layer: next((format_of(own) for it, own in groups if it.cover(layer)), "plain")


def _compressed_tensors(fields: Table) -> FormatOfLayer:
    """A group that names the experts wins over one for every `Linear`."""
    if sparsity := fields.get("sparsity_config"):
        _choice(_table("sparsity_config", sparsity), "format", None, "dense")
    _choice(fields, "transform_config", None, {})
    listed = _table("config_groups", fields.get("config_groups") or {})
    groups = [{"targets": ["Linear"], **_table(name, it)} for name, it in listed.items()]
    named = [(Modules("targets", it["targets"]), it) for it in groups]
    general = [it for it in groups if "Linear" in (it["targets"] or ())]

    def format_of(layer: int) -> str:
        own = [it for targets, it in named if targets.cover(layer)] or general
        return _compressed_format(own[0]) if own and own[0].get("weights") else "plain"

    return format_of


def _compressed_format(group: Table) -> str:
    weights = _table("weights", group["weights"])
    if _choice(weights, "type", None, "int", "float") != "float":
        _choice(group, "input_activations", None)  # such weights are stored unpacked
        _choice(weights, "strategy", None, "group", "channel")
        _choice(weights, "actorder", None, False, "weight", "static")
        return _int4(weights, "num_bits", symmetric=weights.get("symmetric", True))
    _choice(weights, "symmetric", None, True)
    if _choice(weights, "num_bits", 4, 8) == 4:
        return "nvfp4" if _choice(weights, "group_size", 16, 32) == 16 else "mxfp4"
    if _choice(weights, "strategy", "block", "channel", "tensor") != "block":
        return "channel_fp8"
    _choice(weights, "block_structure", [128, 128], "128x128")
    return "block_fp8"


_METHODS: dict[str, Callable[[Table], FormatOfLayer]] = {
    "fp8": _fp8,
    "mxfp4": lambda fields: lambda layer: "mxfp4",
    "awq": _awq,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "compressed-tensors": _compressed_tensors,
}


def _int4(fields: Table, bits: str, symmetric: bool) -> str:
    _choice(fields, bits, 4)
    size = fields.get("group_size")
    if size not in (None, -1) and (type(size) is not int or size <= 0 or size % 32):
        raise UsageError(
            f"no operator serves experts with group_size {size!r}: only multiples of 32"
        )
    return "int4" if symmetric else "int4_zero_points"


def _choice(fields: Table, key: str, *served: Any) -> Any:
    """Return the key's value, if it is among these. None stands for a key that is left out."""
    if (value := fields.get(key)) in served:
        return value
    if value is None:
        raise UsageError(f"the quantisation config has no {key}")
    others = ", ".join(repr(it) for it in served if it is not None)
    raise UsageError(
        f"no operator serves experts with {key} {value!r}" + (f": only {others}" if others else "")
    )


def _table(name: str, value: object) -> Table:
    if not isinstance(value, dict):
        raise UsageError(f"{name} must be a JSON object, not {value!r}")
    return value


def _flattened(fields: Table, method: str | None) -> Table:
    """ModelOpt's own file has its fields one level down."""
    inner = _table("quantization", fields.get("quantization", {}))
    return {"quant_method": method, **fields, **inner}
