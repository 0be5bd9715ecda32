"""Argument checking and packing, which need no GPU."""

import ctypes
import struct

import numpy as np
import pytest
import torch

from jitcache import Kernel, UsageError
from jitcache.runtime.arguments import Signature

PREAMBLE = """
#include <cuda_fp16.h>
#include <cuda_bf16.h>
struct Pair { int a; float b; };
enum class Mode : short { on };
"""


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_float))


def pack(signature, *args):
    cubin = Kernel.from_source(f"{PREAMBLE}__global__ void k({signature}) {{}}", "k").compile(
        arch="sm_90"
    )
    parameters = Signature(cubin)
    buffer = parameters.new_buffer()
    parameters.pack(buffer.data, args, 0, 0)
    table = (ctypes.c_void_p * len(args)).from_address(buffer.table)
    return b"".join(map(ctypes.string_at, table, (it.size for it in cubin.signature)))


@pytest.mark.parametrize(
    ("signature", "value", "expected"),
    [
        ("float", 2.0, struct.pack("f", 2)),
        ("float", 2, struct.pack("f", 2)),
        ("float", np.float64(0.5), struct.pack("f", 0.5)),
        ("float", -np.inf, struct.pack("f", -np.inf)),
        ("double", 0.1, struct.pack("d", 0.1)),
        ("__half", 1.5, b"\x00\x3e"),
        ("__nv_bfloat16", 1 + 2**-8 + 2**-40, b"\x81\x3f"),
        ("__nv_bfloat16", 1 + 2**-8, b"\x80\x3f"),
        ("int", -(2**31), struct.pack("i", -(2**31))),
        ("int", np.uint8(7), struct.pack("i", 7)),
        ("int", ctypes.c_int(7), struct.pack("i", 7)),
        ("size_t", 2**64 - 1, b"\xff" * 8),
        ("bool", True, b"\x01"),
        ("bool", 0, b"\x00"),
        ("Mode", -2, struct.pack("h", -2)),
        ("float*", 4096, struct.pack("Q", 4096)),
        ("float*", ctypes.c_void_p(4096), struct.pack("Q", 4096)),
        ("float*", None, bytes(8)),
        ("Pair", Pair(1, 2), struct.pack("if", 1, 2)),
        ("Pair", np.array((1, 2), "i4,f4"), struct.pack("if", 1, 2)),
        ("Pair", np.array((1, 2), "i4,f4")[()], struct.pack("if", 1, 2)),
    ],
)
def test_values_become_the_compiled_type(signature, value, expected):
    assert pack(signature, value) == expected


def test_padding_between_arguments():
    assert pack("char, double, short", 1, 2.0, 3) == struct.pack("<bdh", 1, 2.0, 3)


@pytest.mark.parametrize(
    ("signature", "value", "message"),
    [
        ("int", 2**40, "outside the range -2147483648 to 2147483647"),
        ("int", 2.0, "expected an integer, not float"),
        ("int", torch.tensor(1), "expected an integer, not Tensor"),
        ("unsigned", -1, "outside the range 0 to"),
        ("bool", 2, "outside the range 0 to 1"),
        ("float", 1e40, "too large for float32"),
        ("float", 10**400, "too large for float32"),
        ("float", "2", "expected a number, not str"),
        ("__half", 1e5, "too large for float16"),
        ("__nv_bfloat16", 1e39, "too large for bfloat16"),
        ("float*", torch.ones(2), "host memory"),
        ("void*", torch.ones(2), "host memory"),
        ("float*", np.ones(2, np.float32), "host memory"),
        ("float*", -8, "not an address"),
        ("float*", True, "expected an array"),
        ("float*", [1.0], "expected an array"),
        ("Pair", b"short", "has 5 bytes, and the kernel takes 8"),
        ("Pair", (1, 2.0), "ctypes structure"),
    ],
)
def test_wrong_values_are_refused_by_position(signature, value, message):
    with pytest.raises(UsageError, match=rf"k: argument 2 \(.*\): .*{message}"):
        pack(f"char, {signature}", 0, value)


def test_a_wrong_count_shows_the_signature():
    with pytest.raises(UsageError, match=r"k\(int, __half\*\) takes 2 arguments, and got 1"):
        pack("int, half*", 1)
