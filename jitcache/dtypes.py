"""Element types: one table for their names in Python, C++ and DLPack."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str  # as torch and numpy spell it
    cpp: str
    size: int  # bytes
    dlpack: tuple[int, int]  # type code and bits
    aliases: tuple[str, ...] = ()
    header: str | None = None


DTYPES = (
    DType("bool", "bool", 1, (6, 8), ("__nv_bool",)),
    DType("int8", "signed char", 1, (0, 8), ("int8_t",)),
    DType("int16", "short", 2, (0, 16), ("int16_t",)),
    DType("int32", "int", 4, (0, 32), ("int32_t",)),
    DType("int64", "long long", 8, (0, 64), ("int64_t",)),
    DType("uint8", "unsigned char", 1, (1, 8), ("uint8_t",)),
    DType("uint16", "unsigned short", 2, (1, 16), ("uint16_t",)),
    DType("uint32", "unsigned int", 4, (1, 32), ("uint32_t", "unsigned")),
    DType("uint64", "unsigned long long", 8, (1, 64), ("uint64_t",)),
    DType("float16", "__half", 2, (2, 16), ("fp16", "half"), "cuda_fp16.h"),
    DType("bfloat16", "__nv_bfloat16", 2, (4, 16), ("bf16", "nv_bfloat16"), "cuda_bf16.h"),
    DType("float32", "float", 4, (2, 32), ("fp32",)),
    DType("float64", "double", 8, (2, 64), ("fp64",)),
    DType("float8_e4m3fn", "__nv_fp8_e4m3", 1, (10, 8), ("e4m3", "fp8_e4m3", "fp8"), "cuda_fp8.h"),
    DType("float8_e5m2", "__nv_fp8_e5m2", 1, (12, 8), ("e5m2", "fp8_e5m2"), "cuda_fp8.h"),
    DType("float8_e8m0fnu", "__nv_fp8_e8m0", 1, (14, 8), ("e8m0",), "cuda_fp8.h"),
    DType("float4_e2m1fn_x2", "__nv_fp4x2_e2m1", 1, (17, 4), ("e2m1", "fp4"), "cuda_fp4.h"),
)

_BY_NAME = {name: dtype for dtype in DTYPES for name in (dtype.name, dtype.cpp, *dtype.aliases)}


def find_dtype(value: object) -> DType | None:
    """Return the dtype that a name or a torch, numpy, CuPy or JAX object stands for, if any."""
    name = value.__name__ if isinstance(value, type) else str(value)
    return _BY_NAME.get(name.removeprefix("torch."))
