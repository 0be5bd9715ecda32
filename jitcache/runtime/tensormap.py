"""TensorMap: the description that the tensor memory accelerator (TMA) copies tiles by."""

import ctypes
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from operator import index
from typing import Any, Literal, NamedTuple

from ..dtypes import find_dtype
from ..errors import UsageError
from . import driver
from .arrays import Array, dense_strides, describe_array, is_array
from .frameworks import current_device

_SWIZZLES = (0, 32, 64, 128)  # in the order of the driver's enums
_PROMOTIONS = (0, 64, 128, 256)
_MAX_BOX_BYTES = 228 * 1024
_MAX_SIZE = 2**31  # as CUDA 13.5's cuda.h has it; 12.9's says 2^32, which no coordinate reaches
_BLACKWELL = (10, 11, 12)

# Types that the copy converts float32 data to. Any type that the driver lacks moves as raw bits.
_CONVERSIONS = ("float32_ftz", "tfloat32", "tfloat32_ftz")
_FLOATS = ("float16", "bfloat16", "float32", "float64", *_CONVERSIONS)
_NATIVE = (*_FLOATS, "int32", "int64")


class _Description(NamedTuple):
    """Dimensions run outermost first, as in Python."""

    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle: int
    l2_promotion: int
    oob_fill: str


class TensorMap:
    """A tiled tensor map. Pass it for a `const __grid_constant__ CUtensorMap` parameter.

    It is checked here, with no GPU, and encoded by the driver at its first launch. Dimensions run
    outermost first, as in the array's shape; device code gives coordinates innermost first.

    Args:
        array: An array of rank 1 to 5, or a device address with `dtype` and `shape`.
        box: Elements that one copy moves along each dimension. A packed fp4 pair is one element.
        dtype: The address's element type, or another of the same size for an array.
            float32 data may also move as "float32_ftz", "tfloat32" or "tfloat32_ftz".
        shape: The address's shape.
        strides: The address's strides in elements; dense by default.
        swizzle: 0, 32, 64 or 128 bytes. By default the box's inner bytes if they are one of these,
            and else none.
        element_strides: The step of a copy along each dimension, 1 to 8.
        l2_promotion: 0, 64, 128 or 256: the bytes that L2 fetches at once.
        oob_fill: What elements outside the array read as.
    """

    SIZE = 128

    def __init__(
        self,
        array: Any,
        box: int | Sequence[int],
        *,
        dtype: object = None,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        swizzle: int | None = None,
        element_strides: Sequence[int] | None = None,
        l2_promotion: int = 128,
        oob_fill: Literal["zero", "nan"] = "zero",
    ) -> None:
        self.array = array
        """What the map describes, which it keeps alive."""
        self._on_host = False
        self.device: int | None = None
        """The array's GPU, if it is known."""
        if is_array(array):
            if shape is not None or strides is not None:
                raise UsageError("TensorMap: shape and strides go with an address, not an array")
            view = describe_array(array)
            self.device, self._on_host = view.device, view.device is None
        else:
            view = _from_address(array, dtype, shape, strides)
        name, itemsize = _element_type(view.dtype if dtype is None else dtype)
        if itemsize != _element_type(view.dtype)[1]:
            raise UsageError(
                f"TensorMap: dtype {name} differs in size from the data's {view.dtype}"
            )

        self.box = _ints("box", box)
        inner_bytes = self.box[-1] * itemsize if self.box else 0
        automatic = inner_bytes if inner_bytes in _SWIZZLES else 0
        self.swizzle = automatic if swizzle is None else swizzle
        self.shape, self.dtype = view.shape, name
        steps = _ints("element_strides", element_strides or (1,) * len(view.shape))
        self._description = _Description(
            view.address, name, itemsize, view.shape, _tidy_strides(view, itemsize),
            self.box, steps, self.swizzle, l2_promotion, oob_fill,
        )  # fmt: skip
        _validate(self._description)
        self._encoded: bytes | None = None

    def __bytes__(self) -> bytes:
        """The driver's 128 bytes, for a map that goes inside a struct."""
        if self._encoded is None:
            self._encoded = _encode(self._description, self._gpu())
        return self._encoded

    def bytes_at(self, address: int) -> bytes:
        """The same for other data of this layout on this GPU, with no checks but the address's."""
        if not isinstance(address, int) or not 0 < address < 2**64 or address % 16:
            raise UsageError(f"TensorMap: the address {address!r} must be aligned to 16 bytes")
        return _encode(self._description._replace(address=address), self._gpu())

    def encoder(self, device: int) -> Callable[..., bytes]:
        """Return a function, for one thread, that encodes this box for data of any layout.

        It takes the address, the sizes and the outer strides in bytes, both innermost first.
        """
        return _encoder(self._description, device)

    def _gpu(self) -> int:
        if self._on_host:
            raise UsageError("TensorMap: the array is in host memory; move it to the GPU")
        return current_device() if self.device is None else self.device

    def __repr__(self) -> str:
        return f"<TensorMap {self.dtype}{list(self.shape)}, box {self.box}, swizzle {self.swizzle}>"


def _ints(name: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(index, values)) if hasattr(values, "__iter__") else (index(values),)
    except TypeError:
        raise UsageError(f"TensorMap: {name} must hold integers, not {values!r}") from None


def _element_type(value: object) -> tuple[str, int]:
    if isinstance(value, str) and value in _CONVERSIONS:
        return value, 4
    if dtype := find_dtype(value):
        return dtype.name, dtype.size
    raise UsageError(f"TensorMap: {value} is not an element type that TMA moves")


def _from_address(
    address: Any, dtype: object, shape: Sequence[int] | None, strides: Sequence[int] | None
) -> Array:
    if not isinstance(address, int) or address <= 0 or dtype is None or shape is None:
        raise UsageError("TensorMap takes an array, or a device address with dtype= and shape=")
    name, itemsize = _element_type(dtype)
    shape = _ints("shape", shape)
    if strides is None:
        return Array(address, name, shape, dense_strides(shape, itemsize), None, itemsize)
    if len(strides) != len(shape):
        raise UsageError(f"TensorMap: strides has {len(strides)} entries for rank {len(shape)}")
    return Array(
        address, name, shape, tuple(s * itemsize for s in _ints("strides", strides)), None, itemsize
    )


def _tidy_strides(view: Array, itemsize: int) -> tuple[int, ...]:
    """Frameworks leave the stride of a dimension of size 1 arbitrary; give it a legal one."""
    legal = (*(16,) * (len(view.shape) - 1), itemsize)
    pairs = zip(view.shape, view.strides, strict=True)
    return tuple(legal[axis] if size == 1 else stride for axis, (size, stride) in enumerate(pairs))


@lru_cache(maxsize=4096)
def _validate(description: _Description) -> None:
    if broken := list(_broken_rules(description)):
        raise UsageError("TensorMap: " + "; ".join(broken))


def _broken_rules(it: _Description) -> Iterator[str]:
    rank = len(it.shape)
    if not 1 <= rank <= 5:
        yield f"the rank is {rank} and must be 1 to 5"
        return
    for name, values in (("box", it.box), ("element_strides", it.element_strides)):
        if len(values) != rank:
            yield f"{name} has {len(values)} entries for rank {rank}"
            return

    if it.address % 16:
        yield f"the address {it.address:#x} must be aligned to 16 bytes"
    if it.strides[-1] != it.itemsize:
        yield f"the last dimension must be contiguous, and its stride is {it.strides[-1]} bytes"
    for axis, stride in enumerate(it.strides[:-1]):
        if stride % 16 or not 0 <= stride < 2**40:
            yield (
                f"the stride of dimension {axis} is {stride} bytes and must be "
                "a multiple of 16, not negative and under 2^40"
            )
    for name, values, most in (
        ("shape", it.shape, _MAX_SIZE),
        ("box", it.box, 256),
        ("element_strides", it.element_strides, 8),
    ):
        for axis, value in enumerate(values):
            if not 1 <= value <= most:
                yield f"{name}[{axis}] is {value} and must be 1 to {most}"

    inner = it.box[-1] * it.itemsize
    if inner % 16:
        yield f"the box's inner dimension is {inner} bytes and must be a multiple of 16"
    moved = (size // max(step, 1) for size, step in zip(it.box, it.element_strides, strict=True))
    if (size := math.prod(moved) * it.itemsize) > _MAX_BOX_BYTES:
        yield f"the box is {size} bytes and must fit in {_MAX_BOX_BYTES} of shared memory"
    if it.swizzle not in _SWIZZLES:
        yield f"swizzle is {it.swizzle!r} and must be one of {_SWIZZLES}"
    elif 0 < it.swizzle < inner:
        yield f"the box's inner dimension is {inner} bytes and must fit the swizzle of {it.swizzle}"
    if it.l2_promotion not in _PROMOTIONS:
        yield f"l2_promotion is {it.l2_promotion!r} and must be one of {_PROMOTIONS}"
    if it.oob_fill not in ("zero", "nan"):
        yield f"oob_fill is {it.oob_fill!r} and must be 'zero' or 'nan'"
    elif it.oob_fill == "nan" and it.dtype not in _FLOATS:
        yield f"oob_fill='nan' needs a floating type of 16 bits or more, not {it.dtype}"


@lru_cache(maxsize=4096)
def _encode(it: _Description, device: int) -> bytes:
    with driver.context_on(device):
        return _encoder(it, device)(it.address, *it.shape[::-1], *it.strides[-2::-1])


def _encoder(like: _Description, device: int) -> Callable[..., bytes]:
    """The driver's arguments stay in one buffer, so that a map costs a fraction of a launch."""
    major, _ = driver.capability(device)
    if major < 9:
        raise UsageError("TensorMap: TMA needs a GPU of compute capability 9.0 or later")
    rank, on_blackwell = len(like.box), major in _BLACKWELL
    buffer = (ctypes.c_uint64 * (2 * rank + 1))()  # the address, the sizes and the strides
    pack = partial(struct.Struct(f"<{2 * rank}Q").pack_into, memoryview(buffer).cast("B"), 0)
    room = ctypes.create_string_buffer(2 * TensorMap.SIZE)
    aligned = -ctypes.addressof(room) % TensorMap.SIZE
    encoded = (ctypes.c_char * TensorMap.SIZE).from_buffer(room, aligned)
    element = like.dtype.upper() if like.dtype in _NATIVE else f"UINT{8 * like.itemsize}"
    call_driver = partial(
        driver.c_function("cuTensorMapEncodeTiled"),
        ctypes.byref(encoded),
        int(getattr(driver.api().CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")),
        rank,
        ctypes.c_void_p.from_buffer(buffer),
        ctypes.byref(buffer, 8),
        ctypes.byref(buffer, 8 + 8 * rank),
        ctypes.byref((ctypes.c_uint32 * rank)(*like.box[::-1])),
        ctypes.byref((ctypes.c_uint32 * rank)(*like.element_strides[::-1])),
        0,  # not interleaved
        _SWIZZLES.index(like.swizzle),
        _PROMOTIONS.index(like.l2_promotion),
        int(like.oob_fill == "nan"),
    )

    def describe(numbers: tuple[int, ...]) -> _Description:
        strides = (*numbers[:rank:-1], like.itemsize)
        return like._replace(address=numbers[0], shape=numbers[rank:0:-1], strides=strides)

    def encode(*numbers: int) -> bytes:
        pack(*numbers)
        if call_driver():
            with driver.context_on(device):  # which the thread may have lacked
                status = call_driver()
            if status:
                _validate(describe(numbers))
                raise driver.failure(driver.api().CUresult(status), "encoding a tensor map")
        return _mend_for_blackwell(describe(numbers), encoded.raw) if on_blackwell else encoded.raw

    return encode


def _mend_for_blackwell(it: _Description, encoded: bytes) -> bytes:
    """Apply the workaround in NVIDIA's release notes for driver 595.71.05.

    Drivers can set bit 85 for a strided tensor of under 128 KB. Blackwell's TMA then touches memory
    past the tensor's end, and faults where that is not mapped.
    """
    last = sum((size - 1) * stride for size, stride in zip(it.shape, it.strides, strict=True))
    if last + it.itemsize >= 128 * 1024:
        return encoded
    return (int.from_bytes(encoded, "little") & ~(1 << 85)).to_bytes(TensorMap.SIZE, "little")
