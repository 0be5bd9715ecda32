"""Tensor maps for the kernels' SwizzledTile."""

from functools import lru_cache

from ..runtime.tensormap import TensorMap
from .tensors import Spec, require_aligned

_ANY_ADDRESS = 1024


@lru_cache(maxsize=1024)
def encode_rows(
    spec: Spec, rows: int, address: int, slab_bytes: int | None = None, l2_promotion: int = 128
) -> bytes:
    """Return a map of rank 4 whose box is `rows` rows of one slab.

    By default the tile spans the tensor's last dimension, and the slab follows from that.
    """
    if 0 in spec.shape:  # nothing will be copied
        return b""
    layout = _layout(spec, rows, slab_bytes, l2_promotion)
    return layout.bytes_at(require_aligned(spec.name, address))


@lru_cache(maxsize=1024)
def _layout(spec: Spec, rows: int, slab_bytes: int | None, l2_promotion: int) -> TensorMap:
    """A model's layers share this, which matters where a cache's shape changes with each token."""
    row_bytes = spec.shape[-1] * spec.dtype.itemsize
    slab_bytes = slab_bytes or (128 if row_bytes > 64 else 64 if row_bytes > 32 else 32)
    layout = TensorMap(
        _ANY_ADDRESS,
        (1, 1, rows, slab_bytes // spec.dtype.itemsize),
        dtype=spec.dtype,
        shape=(1, 1, *spec.shape)[-4:],
        strides=(0, 0, *spec.strides)[-4:],
        l2_promotion=l2_promotion,
    )
    layout.device = spec.device
    return layout
