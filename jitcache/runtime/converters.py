"""What each kind of C++ parameter accepts, and how a Python value becomes its bytes."""

import ctypes
import math
import numbers
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from ..cubin import Argument, StructInfo
from ..dtypes import DType, find_dtype
from ..errors import UsageError
from .arrays import describe_array, is_array, may_name_a_stream, wait_for
from .layout import Layout
from .tensormap import TensorMap

_SAME_AS = {"long": "int64", "unsigned long": "uint64"}
_PAIRS = {"__half2": "float16", "__nv_bfloat162": "bfloat16"}
_VECTOR = re.compile(r"u?(char|short|int|long|longlong|float|double)([24])")
_LANE_BYTES = {"char": 1, "short": 2, "int": 4, "float": 4, "long": 8, "longlong": 8, "double": 8}


class Converter(ABC):
    """Checks values for one parameter. Its errors are clauses; the caller names the argument."""

    format: str
    """The `struct` format of what `convert` returns."""

    direct: tuple[type, ...] = ()
    """Types that need no `convert`, because `struct` checks them as strictly."""

    @abstractmethod
    def convert(self, value: Any, device: int, stream: int) -> Any: ...


def converter_for(argument: Argument, structs: Mapping[str, StructInfo] | None = None) -> Converter:
    if structs and argument.base in structs:
        return NamedStruct(argument.base, structs[argument.base])
    if argument.base.endswith("*"):
        return Pointer(argument.base[:-1])
    dtype = _dtype("int8" if argument.base == "char" else argument.base)
    if dtype and (dtype.name == "bool" or "int" in dtype.name):
        return Integer(dtype)
    if dtype and dtype.size > 1:
        return Float(dtype)
    return Struct(argument.size)


def _dtype(cpp: str) -> DType | None:
    dtype = find_dtype(_SAME_AS.get(cpp, cpp))
    return dtype if dtype and (cpp == dtype.cpp or cpp in (*_SAME_AS, "int8")) else None


def _unwrap(value: Any) -> Any:
    """Turn a ctypes or numpy scalar into Python's."""
    if isinstance(value, ctypes._SimpleCData):
        return value.value
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value


def _check_device(found: int | None, device: int) -> None:
    if found is None:
        raise UsageError("the array is in host memory; move it to the GPU")
    if found != device:
        raise UsageError(f"the array is on GPU {found}, and the launch on GPU {device}")


class Pointer(Converter):
    """A pointer to a dtype takes that dtype alone; one to void, char or a struct takes any."""

    format = "Q"
    direct = (int,)

    def __init__(self, pointee: str) -> None:
        element = _dtype(pointee)
        self.dtype = element.name if element else _PAIRS.get(pointee)
        self.alignment = 4 if pointee in _PAIRS else 1
        """What a vector type needs beyond its array's own element alignment."""
        if vector := _VECTOR.fullmatch(pointee):
            self.alignment = min(16, _LANE_BYTES[vector[1]] * int(vector[2]))

    def convert(self, value: Any, device: int, stream: int) -> int:
        if not is_array(value):
            return self._raw(value)
        array = describe_array(value, stream)
        _check_device(array.device, device)
        if self.dtype not in (None, array.dtype):
            raise UsageError(f"the array holds {array.dtype}, and the kernel takes {self.dtype}")
        if array.address % self.alignment:
            raise UsageError(f"the array's address must be aligned to {self.alignment} bytes")
        return array.address

    @staticmethod
    def _raw(value: Any) -> int:
        address = int(value) if type(value).__name__ == "CUdeviceptr" else _unwrap(value)
        if address is None:
            return 0
        if type(address) is not int:
            raise UsageError(f"expected an array, an address or None, not {type(value).__name__}")
        if not 0 <= address < 2**64:
            raise UsageError(f"{address} is not an address")
        return address


class Integer(Converter):
    def __init__(self, dtype: DType) -> None:
        letter, bits = {1: "b", 2: "h", 4: "i", 8: "q"}[dtype.size], 8 * dtype.size
        if dtype.name == "bool":
            self.format, self.direct, self._range = "?", (bool,), (0, 1)
        elif dtype.name.startswith("u"):
            self.format, self.direct, self._range = letter.upper(), (int,), (0, 2**bits - 1)
        else:
            half = 2 ** (bits - 1)
            self.format, self.direct, self._range = letter, (int,), (-half, half - 1)

    def convert(self, value: Any, device: int, stream: int) -> int:
        number = _unwrap(value)
        if not isinstance(number, numbers.Integral):
            raise UsageError(f"expected an integer, not {type(value).__name__}")
        low, high = self._range
        if not low <= int(number) <= high:
            raise UsageError(f"{number} is outside the range {low} to {high}")
        return int(number)


class Float(Converter):
    def __init__(self, dtype: DType) -> None:
        self._name = dtype.name
        self.format = {"float16": "e", "bfloat16": "H", "float32": "f", "float64": "d"}[dtype.name]
        self.direct = () if dtype.name == "bfloat16" else (float, int)

    def convert(self, value: Any, device: int, stream: int) -> float:
        number = _unwrap(value)
        if not isinstance(number, numbers.Real):
            raise UsageError(f"expected a number, not {type(value).__name__}")
        try:
            if self._name == "bfloat16":
                return _bfloat16_bits(float(number))
            struct.pack("<" + self.format, float(number))
        except OverflowError:
            raise UsageError(f"{number} is too large for {self._name}") from None
        return float(number)


def _bfloat16_bits(number: float) -> int:
    """Round once to 8 significant bits, ties to even; the result is exact as a float32."""
    if math.isfinite(number) and number:
        unit = 2.0 ** max(math.frexp(number)[1] - 8, -133)
        number = math.copysign(round(number / unit) * unit, number)
    return int.from_bytes(struct.pack("<f", number)[2:], "little")


class Struct(Converter):
    """Anything passed by value: takes a TensorMap, or a host buffer of exactly its size."""

    def __init__(self, size: int) -> None:
        self.format = f"{size}s"
        self.size = size

    def convert(self, value: Any, device: int, stream: int) -> bytes:
        if type(value) is bytes:
            data = value
        elif isinstance(value, TensorMap):
            data = bytes(value)
            if value.device is not None:
                _check_device(value.device, device)
            if may_name_a_stream(value.array):
                wait_for(value.array, stream)
        else:
            try:
                data = memoryview(value).tobytes()
            except TypeError:
                hint = "; to give fields by name, list them in structs=" * isinstance(
                    value, Mapping
                )
                raise UsageError(
                    f"expected {self.size} bytes as a ctypes structure, a numpy record, bytes "
                    f"or a TensorMap, not {type(value).__name__}{hint}"
                ) from None
        if len(data) != self.size:
            raise UsageError(f"the value has {len(data)} bytes, and the kernel takes {self.size}")
        return data


class NamedStruct(Struct):
    """Also takes its fields by name, and checks each as it would a parameter of that type."""

    def __init__(self, name: str, info: StructInfo) -> None:
        self._layout = Layout.parse(name, info["fields"])
        super().__init__(self._layout.size)
        self._fields: dict[int, tuple[str, Converter]] = {}  # by offset
        for path, offset, kind in self._layout.places():
            dtype = find_dtype(kind)
            cpp = dtype.cpp if dtype else info["pointers"][path][1]
            self._fields[offset] = path, converter_for(Argument(cpp, cpp, offset, 0))

    def convert(self, value: Any, device: int, stream: int) -> bytes:
        if not isinstance(value, Mapping):
            return super().convert(value, device, stream)
        data = bytearray(self.size)
        for offset, form, given in self._layout.leaves(value):
            path, converter = self._fields[offset]
            try:
                if not form.endswith("s"):
                    given = converter.convert(given, device, stream)
                elif type(given) is not bytes:
                    kind = type(given).__name__
                    raise UsageError(f"an array takes a list and a struct a dict, not {kind}")
            except UsageError as error:
                raise UsageError(f"field {path}: {error}") from None
            struct.pack_into("<" + form, data, offset, given)
        return bytes(data)
