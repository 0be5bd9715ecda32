// Prefill and paged attention: any number of queries for each request, over K and V of any layout.
//
// A persistent, warp-specialised kernel. A block has two or three consumer warpgroups, and one of
// scheduler, loaders and converters. docs/prefill-design.md derives the design.
#include "attend.cuh"
#include "convert.cuh"
#include "load.cuh"
#include "merge.cuh"

namespace jc::prefill {

template <class C>
__global__ void __launch_bounds__(C::threads, 1)
attention(const __grid_constant__ KvCache cache, const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= block_shared_bytes, "the tiles do not fit in shared memory");
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(shared_bytes);
  const int warp = warp_id(), role = warp - 4 * C::consumers;

  // Without `opaque`, heads of 256 with a soft cap spill a register under NVRTC 13.0.
  if (opaque(threadIdx.x) == 0) shared.init(cache.is_gathered());
  if (threadIdx.x == warp_size) {
    params.q_map.prefetch();
    cache.k_map.prefetch();
    cache.v_map.prefetch();
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (role == (C::scheduler_warp ? 3 : 0)) {  // while it still has the registers
    const Balance balance = Balancer<C>(params).run();
    if (lane_id() == 0) {
      shared.balance = balance;
      shared.progress = {blockIdx.x < balance.memory_blocks ? memory_bound : compute_bound};
    }
  }
  __syncthreads();

  if (role < 0) {
    grow_registers<C::consumer_registers>();
    Consumer<C>(params, shared, warp / 4).run();
    if (shared.balance.splits()) merge_parts(params, shared);
  } else {
    shrink_registers<C::producer_registers>();
    if (role == 0) load_queries_and_keys(cache, params, shared);
    else if (role == 1) load_values(cache, params, shared);
    else if (C::scheduler_warp && role == 3) schedule(params, shared);
    else if (role < 4) convert<!C::k_warpgroup, true>(shared, cache.is_gathered());
    else if constexpr (C::k_warpgroup) convert<true, false>(shared, cache.is_gathered());
  }
}

}  // namespace jc::prefill
