"""Named layouts: what they pack, and that the compiler catches each way of being wrong."""

import struct

import pytest

from jitcache import CompileError, Kernel, UsageError
from jitcache.runtime.layout import Layout, Opaque, Repeated

POINT = Layout(x="float32", y="int16")
BASE = Layout("Base", id="uint8")
SHAPE = Layout(
    "Shape", BASE, data="pointer", points=Repeated(POINT, 2), blob=Opaque(32, 32), count="int32"
)
VALUES = {"id": 1, "data": 2, "points": [{"x": 3, "y": 4}], "blob": None, "count": 5}

SOURCE = """
struct Point { float x; short y; };
struct Base { unsigned char id; };
struct alignas(32) Blob { char bytes[32]; };
struct Shape : Base { int* data; Point points[2]; Blob blob; int count; };
__global__ void k(Shape) {}
"""


def compile_with_assertions(source):
    return Kernel.from_source(source + SHAPE.assertions(), "k").compile(arch="sm_80")


def test_fields_go_where_the_compiler_has_them():
    assert compile_with_assertions(SOURCE).signature[0].size == SHAPE.size
    assert SHAPE.pack(VALUES) == struct.pack("<B7xQfh2x8x32xi28x", 1, 2, 3, 4, 5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("int count;", "int* added; int count;", "Shape has count at another offset"),
        ("int count;", "int count, added;", "Shape has a field that its layout lacks"),
        ("short y;", "short y, added;", r"Shape.points\[\] has a field that its layout lacks"),
        ("int count;", "float count;", "Shape.count is no int32"),
        ("int count;", "unsigned count;", "Shape.count is no int32"),
        ("int* data;", "long long data;", "Shape.data is no pointer"),
        ("short y;", "char y;", r"Shape.points\[\].y does not have 2 bytes"),
    ],
)
def test_a_change_that_keeps_the_size_is_caught(old, new, message):
    with pytest.raises(CompileError, match=message):
        compile_with_assertions(SOURCE.replace(old, new))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (VALUES | {"cuont": 1}, "Shape has no field cuont; did you mean count"),
        ({"id": 1}, "Shape needs a value for its field data"),
        (VALUES | {"id": 256}, "cannot pack 256"),
        (VALUES | {"blob": b"short"}, "blob takes 32 bytes, not 5"),
        (VALUES | {"points": [None] * 3}, "points holds 2 elements, not 3"),
    ],
)
def test_wrong_values_are_named(values, message):
    with pytest.raises(UsageError, match=message):
        SHAPE.pack(values)
