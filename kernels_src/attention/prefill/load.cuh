// The two loading warps. One schedules, and copies Q and K. The other copies V.
#pragma once

#include "../kv_cache.cuh"
#include "schedule.cuh"

namespace jc::prefill {

// Reads the block scales of one work tile's KV tiles, in their order.
class ScaleReader {
 public:
  // A scale of V that is zero, or so far below an earlier one that the accumulators would overflow,
  // counts as 2^-60 of that.
  INLINE TileScales next(const Params& params, const WorkTile& work, int key) {
    const int head = (work.request * params.heads + work.head) / params.group_size;
    const float k = work.valid_end ? params.k_scale.of_block(head, key) : 1;
    const float v = work.valid_end ? params.v_scale.of_block(head, key) : 1;
    const float before = unit;
    min_unit = fmaxf(min_unit, fabsf(v) * 0x1p-60f);
    unit = copysignf(fmaxf(fabsf(v), min_unit), v);
    return {k, unit, __fdividef(before, unit)};
  }

 private:
  float unit = 0, min_unit = 1e-37f;
};

template <class C, class H, bool IsV>
class Loader {
  using Copy = typename H::Copy;

 public:
  INLINE Loader(Buffers<C, H>& buffers, Rings<C, H>& rings) : buffers(buffers), rings(rings) {}

  // A lane has one box of each tile. The table is not read for boxes of no valid key.
  INLINE void load(const KvCache& cache, const Params& params, const WorkTile& work) {
    const int row = lane_id() * cache.box_tokens, kv_head = work.head / params.group_size;
    const int box_bytes = cache.box_tokens * Copy::slabs * Copy::slab_bytes;
    ScaleReader reader;
#pragma unroll 1
    for (int key = work.last_key; key >= work.first_key; key -= C::tile_kv) {
      const bool mine = row < C::tile_kv && key + row < work.valid_end &&
                        key + row + cache.box_tokens > work.valid_begin;
      const int owner = params.kv.cu_seqlens ? 0 : work.request;
      const auto place = mine ? cache.locate(owner, work.kv_start + key + row) : KvCache::Place{};
      const int bytes = __popc(__ballot_sync(whole_warp, mine)) * box_bytes;

      constexpr bool scaled = C::block_scales && !IsV;
      const TileScales scales = scaled ? reader.next(params, work, key) : TileScales{};
      TileScales& slot = rings.scales[ready.stage];
      const auto [into, landed] = acquire(IsV && !work.template has_only_valid_keys<C>(key));
      if (scaled && lane_id() == 0) slot = scales;
      if (lane_id() == 0) landed.arrive_expecting(bytes);
      __syncwarp();
      if (mine)
        (IsV ? cache.v_map : cache.k_map)
            .load_rows(into, row, landed, evict_normal(), place.token, kv_head,
                       IsV ? place.v_page : place.k_page);
    }
  }

 private:
  struct Destination {
    const Copy& tile;
    Barrier& barrier;
  };

  // A tile that needs no conversion still goes to the converters if it has rows to clear.
  INLINE Destination acquire(bool needs_clearing) {
    if constexpr (H::converted) {
      const auto at = copied.next();
      return {buffers.copies[at.stage], rings.copied.acquire(at)};
    } else {
      const auto at = ready.next();
      Barrier& full = rings.ready.acquire(at);
      return {buffers.tiles[at.stage], needs_clearing ? rings.copied.acquire(copied.next()) : full};
    }
  }

  Buffers<C, H>& buffers;
  Rings<C, H>& rings;
  typename Pipeline<C::stages>::Cursor ready;
  typename Pipeline<Buffers<C, H>::copy_stages>::Cursor copied;
};

template <class C>
INLINE void schedule_and_load_keys(const KvCache& cache, const Params& params, Shared<C>& shared) {
  Scheduler<C> scheduler(params);
  Loader<C, typename C::K, false> keys(shared.k, shared.k_rings);
  typename Pipeline<C::q_stages>::Cursor q_at;
  Pipeline<4>::Cursor work_at;

  for (int tile_index = blockIdx.x;; tile_index = scheduler.next_tile_index(), q_at.advance()) {
    Barrier& described = shared.work_ring.acquire(work_at);
    WorkTile& work = shared.work_tiles[work_at.next().stage];
    const bool found = scheduler.describe(tile_index, work);
    if (lane_id() == 0) described.arrive();
    if (!found) return scheduler.finish();

    Barrier& landed = shared.q_ring.acquire(q_at);
    if (lane_id() == 0) {
      landed.arrive_expecting(sizeof(shared.q[0].bytes));
      params.q_map.load_rows(shared.q[q_at.stage], 0, landed, evict_first(),
                             work.q.start + work.first_query, work.head, work.q.row);
    }
    keys.load(cache, params, work);
  }
}

template <class C>
INLINE void load_values(const KvCache& cache, const Params& params, Shared<C>& shared) {
  Loader<C, typename C::V, true> values(shared.v, shared.v_rings);
  shared.for_each_work_tile([&](const WorkTile& work) { values.load(cache, params, work); });
}

}  // namespace jc::prefill
