// Grouped GEMM: each expert's tokens times the transpose of its weights.
//
// A persistent, warp-specialised kernel. A block has two consumer warpgroups, and one of producers.
// docs/grouped-gemm.md derives the design.
#include "epilogue.cuh"
#include "load.cuh"

namespace jc::gemm {

template <class C>
INLINE void consume(const Params& params, Shared<C>& shared, int warp) {
  Mainloop<C> mainloop(params, shared, warp / 4);
  TileStore<C> store(params, shared.out[C::tokens_on_n ? 0 : warp]);
  for (Pipeline<2>::Cursor at;; at.advance()) {
    shared.work_ring.wait(at);
    const WorkTile work = shared.work_tiles[at.stage];
    shared.work_ring.release(at);
    if (work.expert < 0) break;

    if (!C::tokens_on_n && work.first_row + warp / 4 * warpgroup_rows >= work.stop_row) {
      mainloop.skip();
    } else {
      const Epilogue<C> epilogue(params, shared, work, warp);
      Accumulators<C> acc;
      mainloop.multiply(acc, [&] { store.send_one(); });
      epilogue.finish(acc, store);
    }
  }
  store.close();
}

template <class C>
__global__ void __launch_bounds__(C::threads, 1) grouped(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= block_shared_bytes, "the tiles do not fit in shared memory");
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(shared_bytes);
  const int warp = warp_id();

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == warp_size) params.w_map.prefetch();
  if constexpr (C::paired) sync_cluster(); else __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (warp < consumer_warps) {
    grow_registers<C::routed ? 224 : 232>();
    consume(params, shared, warp);
  } else {
    shrink_registers<C::routed ? 56 : 40>();
    if (warp < consumer_warps + C::producer_warps) Producer<C>(params, shared).run();
  }
}

}  // namespace jc::gemm
