"""The structs of kernels_src/common, and the values that fill them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...runtime.layout import Layout, Opaque
from ...runtime.tensormap import TensorMap
from .specs import Spec

TENSOR_MAP = Opaque(TensorMap.SIZE, alignment=128)

SCALE = Layout("jc::Scale", on_device="pointer", on_host="float32")
DIVISOR = Layout("jc::Divisor", value="uint32", multiplier="uint32", shift="uint32")


class Filled(NamedTuple):
    """A kernel's argument. A pointer's value may be a Spec."""

    layout: Layout
    values: Mapping[str, Any]


def divisor_fields(value: int) -> dict[str, int]:
    """x // value is (x * (2^32 + multiplier)) >> (32 + shift), for every x under 2^31."""
    shift = (value - 1).bit_length()
    multiplier = (2**32 * (2**shift - value)) // value + 1
    return {"value": value, "multiplier": multiplier, "shift": shift}


def scale_fields(scale: Spec | float) -> dict[str, Any]:
    if not isinstance(scale, Spec):
        return {"on_device": None, "on_host": scale}
    single = scale.dtype == "float32" and all(size == 1 for size in scale.shape)
    scale.require(single, "be a number or one float32")
    return {"on_device": scale, "on_host": None}


def head_scale_fields(scale: Spec | float, kv_heads: int) -> tuple[dict[str, Any], int]:
    """Also return the stride between the KV heads' scales, which is 0 where they share one."""
    if not isinstance(scale, Spec) or all(size == 1 for size in scale.shape):
        return scale_fields(scale), 0
    of_each = scale.dtype == "float32" and scale.shape == (kv_heads,)
    scale.require(of_each, f"be a number, one float32, or float32 [{kv_heads}]")
    return {"on_device": scale, "on_host": None}, scale.strides[0]
