// Grouped GEMM: each expert's tokens times the transpose of its weights.
//
// A persistent, warp-specialised kernel. A block has two consumer warpgroups, and one of producers.
// docs/grouped-gemm.md derives the design.
#include "epilogue.cuh"
#include "load.cuh"
#include "split_k.cuh"

namespace jc::gemm {

template <class C>
INLINE void consume(const Params& params, Shared<C>& shared, int warp) {
  Mainloop<C> mainloop(params, shared, warp / 4);
  TileStore<C> store(params, shared, warp);
  if (!awaits_rows<C>(params)) wait_for_previous_kernel();
  for (typename Shared<C>::WorkCursor at;; at.advance()) {
    const WorkTile work = shared.take_work(at);
    if (work.expert < 0) break;
    mainloop.begin(work);

    if (!C::tokens_on_n && work.first_row + warp / 4 * warpgroup_rows >= work.stop_row) {
      mainloop.skip();
    } else {
      const Epilogue<C> epilogue(params, shared, work, warp);
      Accumulators<C> acc;
      mainloop.multiply(acc, [&] { store.send_one(); });
      let_next_kernel_start();
      if constexpr (C::splits_k)
        if (work.splits > 1 && !join_splits<C>(params, work, acc)) continue;
      epilogue.finish(acc, store);
      announce_rows<C>(params, work);
    }
  }
  store.close();
}

template <class C>
__global__ void __launch_bounds__(C::threads, 1)
grouped(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= block_shared_bytes, "the tiles do not fit in shared memory");
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(shared_bytes);
  const int warp = warp_id();

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == warp_size) params.w_map.prefetch();
  if (threadIdx.x == 2 * warp_size && !C::routed) params.x_map.prefetch();
  if (threadIdx.x == 3 * warp_size && C::Format::widens_weights) params.w_scale_map.prefetch();
  if constexpr (C::paired) sync_cluster(); else __syncthreads();

  if (warp < consumer_warps) {
    grow_registers<C::consumer_registers>();
    consume(params, shared, warp);
  } else {
    shrink_registers<C::producer_registers>();
    if (warp < consumer_warps + C::producer_warps) Producer<C>(params, shared).run();
  }
}

}  // namespace jc::gemm
