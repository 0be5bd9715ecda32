"""Tensor maps: described and checked with no GPU, and then held against the driver and TMA."""

import ctypes
import random

import numpy as np
import pytest
import torch

import jitcache
from jitcache import Kernel, TensorMap, UsageError
from jitcache.runtime import tensormap

HALF = torch.empty(256, 256, dtype=torch.half)
AT = {"array": 4096, "dtype": "float32"}


@pytest.mark.parametrize(
    ("dtype", "inner", "swizzle"),
    [
        (torch.half, 64, 128),
        (torch.half, 32, 64),
        (torch.half, 16, 32),
        (torch.half, 8, 0),
        (torch.half, 24, 0),
        (torch.half, 128, 0),
        (torch.float32, 32, 128),
        (torch.float8_e4m3fn, 128, 128),
        (torch.float4_e2m1fn_x2, 64, 64),
    ],
)
def test_swizzle_follows_the_inner_bytes(dtype, inner, swizzle):
    assert TensorMap(torch.empty(16, 256, dtype=dtype), box=(8, inner)).swizzle == swizzle


def test_other_arrays_and_addresses_describe():
    assert TensorMap(np.zeros((4, 8, 64), np.int16), (1, 8, 64)).dtype == "int16"
    assert TensorMap(**AT, shape=(1, 7), strides=(3, 1), box=(1, 4)).shape == (1, 7)


@pytest.mark.parametrize(
    ("keywords", "rule"),
    [
        ({"array": torch.empty((2,) * 6), "box": (1,) * 6}, "rank is 6 and must be 1 to 5"),
        ({"array": torch.empty(()), "box": ()}, "rank is 0"),
        ({"box": (64,)}, "box has 1 entries for rank 2"),
        ({"box": (1.5, 64)}, "box must hold integers"),
        ({"array": HALF[:, 1:]}, "aligned to 16 bytes"),
        ({"array": HALF.T}, "last dimension must be contiguous"),
        ({"array": torch.empty(8, 9)}, "stride of dimension 0 is 36 bytes"),
        ({**AT, "shape": (2, 8), "strides": (2**38, 1)}, r"under 2\^40"),
        ({**AT, "shape": (2**31 + 1, 8)}, r"shape\[0\] is 2147483649"),
        ({"array": HALF[:0]}, r"shape\[0\] is 0"),
        ({"box": (257, 8)}, r"box\[0\] is 257 and must be 1 to 256"),
        ({"box": (8, 4)}, "inner dimension is 8 bytes and must be a multiple of 16"),
        ({"array": torch.empty(8, 8), "box": (256, 256)}, "shared memory"),
        ({"box": (8, 64), "swizzle": 64}, "must fit the swizzle of 64"),
        ({"swizzle": 16}, "swizzle is 16"),
        ({"element_strides": (9, 1)}, r"element_strides\[0\] is 9"),
        ({"l2_promotion": 32}, "l2_promotion is 32"),
        ({"dtype": "int16", "oob_fill": "nan"}, "needs a floating type"),
        ({"dtype": "float32"}, "differs in size"),
        ({"array": HALF.to(torch.complex128)}, "not an element type"),
        ({"array": 4096}, "address with dtype= and shape="),
        ({"box": (0, 4)}, r"box\[0\] is 0.*; the box's inner dimension"),
    ],
)
def test_each_broken_rule_is_named(keywords, rule):
    with pytest.raises(UsageError, match=rule):
        TensorMap(**{"array": HALF, "box": (8, 8), **keywords})


def test_host_memory_is_never_encoded():
    with pytest.raises(UsageError, match="host memory"):
        bytes(TensorMap(HALF, (8, 8)))


@pytest.mark.parametrize(
    ("capability", "rows", "kept"),
    [((10, 0), 32, False), ((12, 0), 32, False), ((10, 0), 33, True), ((9, 0), 32, True)],
)
def test_blackwells_workaround_clears_one_bit_of_a_small_map(capability, rows, kept, fake_gpu):
    fake_gpu.capabilities[0] = capability
    encoded = bytes(TensorMap(**AT, shape=(rows, 8), strides=(1024, 1), box=(8, 8)))
    assert int.from_bytes(encoded[8:16], "little") == 2**64 - 1 - (0 if kept else 1 << 21)


COPY_BOX = r"""
#include <cuda.h>
// Copies the box at (0, ..., 0, x) to `out` as it lies in shared memory.
__global__ void copy_box(const __grid_constant__ CUtensorMap map, void* out, int x, int bytes) {
  extern __shared__ __align__(1024) char box[];
  auto* barrier = box + bytes;
  const unsigned to = __cvta_generic_to_shared(box), done = __cvta_generic_to_shared(barrier);
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(done));
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(done), "r"(bytes));
  asm volatile("cp.async.bulk.tensor." RANK "d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3" ZEROS "}], [%2];" ::"r"(to), "l"(&map), "r"(done), "r"(x));
  for (int ready = 0, tries = 0; !ready && tries < 1000; ++tries)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0, 100000;"
                 "  selp.b32 %0, 1, 0, p; }" : "=r"(ready) : "r"(done) : "memory");
  memcpy(out, box, bytes);
}
"""


def copy_box(tensor_map, x, size):
    rank = len(tensor_map.box)
    defines = {"RANK": f'"{rank}"', "ZEROS": '"' + ", 0" * (rank - 1) + '"'}
    out = torch.full((size,), 0x55, dtype=torch.uint8, device="cuda")
    function = Kernel.from_source(COPY_BOX, "copy_box", defines=defines).specialize()
    function(tensor_map, out, x, size, grid=1, block=1, smem=size + 8)
    return out


@pytest.mark.gpu
@pytest.mark.parametrize("rank", range(1, 6))
def test_every_rank_copies_its_box(rank):
    tensor = torch.randn((3, 4, 5, 6, 64)[-rank:], device="cuda")
    box = (2, 3, 2, 4, 12)[-rank:]
    expected = tensor[(*map(slice, box[:-1]), slice(8, 20))]
    copied = copy_box(TensorMap(tensor, box), 8, 4 * expected.numel())
    assert torch.equal(copied.view(torch.float32), expected.flatten())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [dtype.name for dtype in jitcache.dtypes.DTYPES])
@pytest.mark.parametrize("span", [32, 64, 128])
def test_every_type_copies_with_its_swizzle(dtype, span):
    raw = torch.randint(0, 2 if dtype == "bool" else 64, (16, 256), dtype=torch.uint8).cuda()
    tensor = raw.view(getattr(torch, dtype))
    copied = copy_box(TensorMap(tensor, (16, span // tensor.element_size())), 0, 16 * span)
    offsets = torch.arange(16 * span)
    assert torch.equal(copied[offsets ^ (offsets // 128 * 16 % span)], raw[:, :span].flatten())


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 100_000])
def test_a_moved_map_is_the_map_of_its_new_address(rows):
    first, second = torch.empty(2, rows, 36, device="cuda")
    tile = TensorMap(first, (8, 8))
    assert tile.bytes_at(second.data_ptr()) == bytes(TensorMap(second, (8, 8))) != bytes(tile)
    with pytest.raises(jitcache.UsageError, match="aligned to 16 bytes"):
        tile.bytes_at(second.data_ptr() + 4)


@pytest.mark.gpu
def test_a_map_is_what_cuda_python_encodes():
    from cuda.bindings import driver as cu

    tensor = torch.empty(5, 7, 40, device="cuda")[..., :36]
    status, expected = cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        3,
        tensor.data_ptr(),
        [*map(cu.cuuint64_t, (36, 7, 5))],
        [*map(cu.cuuint64_t, (160, 7 * 160))],
        [*map(cu.cuuint32_t, (16, 3, 2))],
        [*map(cu.cuuint32_t, (1, 1, 1))],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    assert not status
    assert bytes(TensorMap(tensor, (2, 3, 16))) == ctypes.string_at(expected.getPtr(), 128)


@pytest.mark.gpu
def test_fill_steps_and_conversion():
    tensor = torch.full((8, 4), 1 + 2**-20, device="cuda") * torch.arange(8).cuda()[:, None]
    tensor_map = TensorMap(tensor, (8, 12), element_strides=(2, 1), oob_fill="nan")
    copied = copy_box(tensor_map, 0, 4 * 12 * 4).view(torch.float32).view(4, 12)
    assert torch.equal(copied[:, :4], tensor[::2]) and copied[:, 4:].isnan().all()
    rounded = copy_box(TensorMap(tensor, (8, 4), dtype="tfloat32"), 0, 128).view(torch.float32)
    assert torch.equal(rounded, tensor.round().flatten())


@pytest.mark.gpu
def test_the_rules_agree_with_the_driver():
    rng, memory, accepted = random.Random(0), torch.empty(1024, device="cuda"), 0

    def pick(good, bad):
        return rng.choice(bad if rng.random() < 0.03 else good)

    for _ in range(3000):
        rank = rng.randint(1, 5)
        dtype, size = rng.choice([("uint8", 1), ("float16", 2), ("int32", 4), ("float64", 8)])
        description = tensormap._Description(
            address=memory.data_ptr() + pick([0, 16], [4, 8]),
            dtype=dtype,
            itemsize=size,
            shape=tuple(pick([1, 7, 300, 2**31], [0, 2**32 + 1]) for _ in range(rank)),
            strides=(*(pick([0, 16, 4096, 2**39], [8, 2**40]) for _ in range(rank - 1)), size),
            box=(*(pick([1, 3, 19, 256], [0, 257]) for _ in range(rank - 1)), pick([16, 48], [3])),
            element_strides=tuple(pick([1, 1, 2, 8], [0, 9]) for _ in range(rank)),
            swizzle=rng.choice([0, 0, 32, 64, 128]),
            l2_promotion=rng.choice([0, 64, 128, 256]),
            oob_fill=pick(["zero"], ["nan"]),
        )
        broken = list(tensormap._broken_rules(description))
        try:
            tensormap._encode(description, 0)
        except jitcache.Error:  # the driver refused it
            assert broken, description
        else:
            assert not broken, description
            accepted += 1
    assert 300 < accepted < 2700
