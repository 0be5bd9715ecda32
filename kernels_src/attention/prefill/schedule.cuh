// The dynamic tile scheduler: blocks take work tiles from an atomic counter as they come free.
//
// The order is by request; then by sections of heads whose K and V fit in L2 together; then from
// the last queries, which see the most keys, to the first. So a launch ends on its shortest tiles.
#pragma once

#include "config.cuh"

namespace jc::prefill {

// One warp of each block has this.
template <class C>
class Scheduler {
 public:
  INLINE explicit Scheduler(const Params& params) : params(params) {}

  // Lane 0 writes `work`. False when there is none left.
  INLINE bool describe(int tile_index, WorkTile& work) {
    cursor.seek(tile_index, params.requests, [&](int r) { return tiles_of(r) * params.heads; });
    const bool found = cursor.index < params.requests;
    if (lane_id() == 0) {
      work.request = found ? cursor.index : -1;
      if (found) fill(work, tile_index - cursor.start);
    }
    __syncwarp();
    return found;
  }

  // A block's first tile index is its own index.
  INLINE int next_tile_index() const {
    const int taken = lane_id() == 0 ? atomicAdd(params.counters, 1) : 0;
    return gridDim.x + uniform(taken);
  }

  INLINE void finish() const {
    if (lane_id() == 0 && arrive_last(params.counters + 1, gridDim.x)) params.counters[0] = 0;
  }

 private:
  static constexpr u32 section_tiles = (16 << 20) / C::tile_bytes;

  INLINE int tiles_of(int request) const {
    return ceil_div(params.q.of(request).extent, C::tile_q);
  }

  INLINE void fill(WorkTile& work, u32 number) const {
    const Lengths::Span q = params.q.of(cursor.index), kv = params.kv.of(cursor.index);
    const u32 tiles = ceil_div(q.extent, C::tile_q);
    const u32 fit = max(section_tiles / max(kv.length / C::tile_kv, 1), 1) * params.group_size;
    const u32 first_head = number / tiles / fit * fit, heads = min(fit, params.heads - first_head);
    number -= first_head * tiles;
    work.head = first_head + number % heads;
    work.q = q;
    work.kv_start = kv.start;

    const int first = (tiles - 1 - number / heads) * C::tile_q, offset = kv.length - q.length;
    const int begin = params.band.begin(first + offset);
    const int end = params.band.end(min(first + C::tile_q, q.length) - 1 + offset, kv.length);
    work.first_query = first;
    work.first_position = first + offset;

    // A work tile that sees nothing gets one KV tile of no valid key, and so writes zeros.
    const bool sees = first < q.length && begin < end;
    work.valid_begin = params.band.begin(offset);
    work.valid_end = sees ? kv.length : 0;
    work.first_key = sees ? begin - u32(begin) % C::tile_kv : 0;
    work.last_key = sees ? end - 1 - u32(end - 1) % C::tile_kv : 0;
  }

  const Params& params;
  RaggedCursor cursor;
};

}  // namespace jc::prefill
