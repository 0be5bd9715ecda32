"""Struct arguments by field name."""

import struct

import pytest
import torch

from jitcache import CompileError, Kernel, Registry, UsageError
from jitcache.store.bundle import write_bundle

SOURCE = """
struct Range { short first, last; };
template <class U> struct Params {
  U* __restrict__ y; const U* xs[2]; bool negate; Range range; double weights[2];
};
template <class U> __global__ void mix(const __grid_constant__ Params<U> p) {
  int i = p.range.first + threadIdx.x;
  if (i < p.range.last) p.y[i] = (p.negate ? -1 : 1) * (p.weights[0] * p.xs[0][i] + p.weights[1] * p.xs[1][i]);
}
"""  # noqa: E501
FIELDS = {
    "y": "pointer",
    "xs": "pointer[2]",
    "negate": "bool",
    "range": {"first": "int16", "last": "int16"},
    "weights": "double[2]",
}


def kernel(fields=FIELDS, source=SOURCE, **keywords):
    structs = {"Params<{T}>": fields}
    return Kernel.from_source(source, "mix<{T}>", structs=structs, defines={"T": 1}, **keywords)


def values(device="cpu", **changes):
    y, *xs = torch.arange(24.0, device=device).view(3, 8)
    fields = {"y": y, "xs": xs, "negate": True, "range": {"first": 1, "last": 7}}
    return fields | {"weights": [2, 0.5]} | changes


def test_fields_reach_their_places_even_from_a_bundle(fake_gpu, tmp_path):
    write_bundle(tmp_path / "b", [kernel().compile(arch="sm_90a", T="float")])
    function = Registry(bundles=tmp_path / "b").lookup("mix", T="float")
    function(given := values(), grid=1, block=8)
    addresses = [it.data_ptr() for it in (given["y"], *given["xs"])]
    packed = struct.pack("<3Q?x2h2x2d", *addresses, True, 1, 7, 2, 0.5)
    function(packed, grid=1, block=8)
    assert [it.arguments for it in fake_gpu.launches] == [[packed], [packed]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"negat": True}, "has no field negat; did you mean negate"),
        ({"range": {"first": 0}}, "needs a value for its field last"),
        ({"range": {"first": 0, "last": 2**15}}, "field range.last: 32768 is outside"),
        ({"xs": [None, torch.zeros(1).half()]}, r"field xs\[1\]: the array holds float16"),
        ({"weights": [1, 2, 3]}, "holds 2 elements, not 3"),
        ({"weights": torch.zeros(2).long().numpy()}, "an array takes a list"),
    ],
)
def test_a_wrong_field_is_named(changes, message, fake_gpu):
    with pytest.raises(UsageError, match=message):
        kernel().specialize(T="float")(values(**changes), grid=1, block=8)
    assert not fake_gpu.launches


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("short first, last", "short last, first", "range has first at another offset"),
        ("bool negate;", "bool negate, added;", "has a field that its layout lacks"),
        ("double weights", "long weights", r"weights\[\] is no float64"),
        ("bool negate", "char negate", "negate is no bool"),
    ],
)
def test_the_compile_fails_once_the_struct_has_changed(old, new, message):
    with pytest.raises(CompileError, match=f"in structs: .*Params<float>.*{message}"):
        kernel(source=SOURCE.replace(old, new)).compile(arch="sm_80", T="float")


def test_a_stored_cubin_does_not_hide_wrong_fields():
    kernel().compile(arch="sm_80", T="float")
    with pytest.raises(CompileError, match="in structs"):
        kernel(FIELDS | {"weights": "int64[2]"}).compile(arch="sm_80", T="float")


def test_a_bound_launch_keeps_the_arrays_that_its_dict_had(fake_gpu):
    y = (given := values())["y"]
    launch = kernel().specialize(T="float").bind(given, grid=1, block=8)
    given["y"] = None
    assert any(it is y for it in launch.keeps_alive[1])


@pytest.mark.gpu
def test_the_kernel_reads_them():
    given = values("cuda")
    expected = given["y"].clone()
    expected[1:7] = -(2 * given["xs"][0] + 0.5 * given["xs"][1])[1:7]
    kernel().specialize(T="float")(given, grid=1, block=8)
    assert torch.equal(given["y"], expected)
