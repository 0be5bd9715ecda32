"""The structs of kernels_src/common, and the values that fill them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...runtime.layout import Layout, Opaque
from ...runtime.tensormap import TensorMap
from .specs import Spec

TENSOR_MAP = Opaque(TensorMap.SIZE, alignment=128)

SCALE = Layout("jc::Scale", on_device="pointer", on_host="float32")


class Filled(NamedTuple):
    """A kernel's argument. A pointer's value may be a Spec."""

    layout: Layout
    values: Mapping[str, Any]


def scale_fields(scale: Spec | float) -> dict[str, Any]:
    if not isinstance(scale, Spec):
        return {"on_device": None, "on_host": scale}
    single = scale.dtype == "float32" and all(size == 1 for size in scale.shape)
    scale.require(single, "be a number or one float32")
    return {"on_device": scale, "on_host": None}
