// Latent attention (MLA), dense or sparse: all heads of a query attend to one cache of latents.
//
// A persistent, warp-specialised kernel. Each tile of keys passes through the score warpgroup to
// the two value warpgroups. docs/latent-design.md derives the design.
#include "scores.cuh"
#include "values.cuh"

namespace jc::latent {

template <class C>
__global__ void __launch_bounds__(threads, 1) attention(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warpgroup = warp_id() / 4;

  if (threadIdx.x == 0) shared.init<C>();
  if (threadIdx.x == warp_size && params.by_tma) params.cache_map.prefetch();
  if constexpr (C::cluster > 1) sync_cluster(); else __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (warpgroup < value_groups) {
    shrink_registers<value_registers>();
    const Segment& last = ValueGroup<C>(params, shared).run();
    if (shared.shares.may_split()) Merger<C>(params, shared).run(last);
  } else {
    grow_registers<score_registers>();
    ScoreGroup<C>(params, shared).run();
  }
}

}  // namespace jc::latent
