"""Occupancy, function attributes and the driver's handle."""

import pytest
import torch

from jitcache import DriverError, Kernel, UsageError

pytestmark = pytest.mark.gpu

SOURCE = """
#include <cooperative_groups.h>
__global__ void __launch_bounds__(256) count(int* blocks, int* seen) {
  if (!threadIdx.x) atomicAdd(blocks, 1);
  cooperative_groups::this_grid().sync();
  if (!threadIdx.x) atomicAdd(seen, *(volatile int*)blocks == gridDim.x);
}
"""


@pytest.fixture(scope="module")
def count():
    return Kernel.from_source(SOURCE, "count", constants={"block": "256"}).specialize()


@pytest.mark.parametrize(("smem", "per_sm"), [(None, 8), (100_000, 2)])
def test_occupancy_is_the_largest_cooperative_grid(smem, per_sm, count):
    occupancy, counters = count.occupancy(smem=smem), torch.zeros(2, dtype=torch.int32).cuda()
    assert occupancy == (per_sm, per_sm * torch.cuda.get_device_properties(0).multi_processor_count)
    count(counters, counters[1:], grid=occupancy.blocks, smem=smem, cooperative=True)
    assert counters.tolist() == [occupancy.blocks] * 2
    with pytest.raises(DriverError, match="COOPERATIVE_LAUNCH_TOO_LARGE"):
        count(counters, counters[1:], grid=occupancy.blocks + 1, smem=smem, cooperative=True)


def test_clusters_fit_whole(count):
    blocks = count.occupancy(smem=200_000, cluster=8).blocks
    assert blocks % 8 == 0 and 0 < blocks <= count.occupancy(smem=200_000).blocks


def test_attributes_and_the_handle(count):
    from cuda.bindings import driver

    assert count.attribute("max_threads_per_block") == 256
    assert count.attribute("num_regs") == count.cubin.registers
    count.set_attribute("preferred_shared_memory_carveout", 100)
    assert count.attribute("preferred_shared_memory_carveout") == 100
    with pytest.raises(UsageError, match="did you mean num_regs"):
        count.attribute("numregs")
    assert driver.cuFuncGetName(count.handle)[1].decode() == count.cubin.symbol
