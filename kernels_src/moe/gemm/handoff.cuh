// Hands rows from a layer's first GEMM to its second, one row tile at a time.
//
// The second's blocks start as the first's leave their SMs. With this they need not wait for its
// slowest block, so memory stays busy. Only tiles with the tokens on N are handed over.
#pragma once

#include "tile.cuh"

namespace jc::gemm {

template <class C>
INLINE bool awaits_rows(const Params& params) {
  return C::tokens_on_n && !C::routed && params.awaited_warps;
}

// Each consumer warp calls this after its stores.
template <class C>
INLINE void announce_rows(const Params& params, const WorkTile& work) {
  if (!(C::tokens_on_n && C::routed && params.stored_warps)) return;
  __syncwarp();
  if (lane_id() == 0) add_and_release(params.stored_warps + work.row_tile, 1);
}

// A whole warp uses it. It reads 32 counters at once, and remembers which were complete.
class RowWaiter {
 public:
  INLINE void wait(const Params& params, int row_tile) {
    if (first <= row_tile && row_tile < stop) return;
    const u32* counter = params.awaited_warps + min(row_tile + lane_id(), params.max_row_tiles - 1);
    u32 complete;
    spin_until([&] {
      complete = __ballot_sync(whole_warp, load_and_acquire(counter) == params.warps_of_row_tile);
      return complete & 1;
    });
    __syncwarp();
    asm volatile("fence.proxy.async.global;" ::: "memory");  // TMA reads the rows
    first = row_tile;
    stop = row_tile + __clz(__brev(~complete));
  }

 private:
  int first = 0, stop = 0;
};

}  // namespace jc::gemm
