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
    const int head = work.request * params.group_size.quotient(params.heads) + work.kv_head;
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

  INLINE void load(const KvCache& cache, const Params& params, const WorkTile& work) {
    if (cache.is_gathered()) gather(cache, work); else copy_boxes(cache, params, work);
  }

 private:
  // By TMA. A lane has one box of each tile. The table is not read for boxes of no valid key.
  INLINE void copy_boxes(const KvCache& cache, const Params& params, const WorkTile& work) {
    const int row = lane_id() * cache.box_tokens;
    const int box_bytes = cache.box_tokens * Copy::slabs * Copy::slab_bytes;
    const u64 policy = uniform(work.reads_keys_once) ? evict_first() : evict_normal();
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
            .load_rows(into, row, landed, policy, place.token, work.kv_head,
                       IsV ? place.v_page : place.k_page);
    }
  }

  // By cp.async, for pages too small for TMA. A lane looks up one key of each 32, and each copy
  // instruction covers one slab of a few keys. Keys that are not valid become zeros.
  INLINE void gather(const KvCache& cache, const WorkTile& work) {
    constexpr u32 lanes_per_key = Copy::slab_bytes / 16, groups = ceil_div(C::tile_kv, warp_size);
    const KvCache::Half& half = IsV ? cache.v : cache.k;
    const u32 byte = lane_id() % lanes_per_key * 16;
#pragma unroll 1
    for (int key = work.last_key; key >= work.first_key; key -= C::tile_kv) {
      const auto page_of = [&](int group) {
        const int own = key + group * warp_size + lane_id();
        if (group >= groups || own < work.valid_begin || own >= work.valid_end) return -1;
        const auto place = cache.locate(work.request, own);
        return IsV ? place.v_page : place.k_page;
      };
      int page = page_of(0);
      const auto [into, landed] = acquire(true);
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        const int token = key + lane_id() & half.page_tokens - 1;
        const u64 own_row = u64(half.row(page, work.kv_head, token));
        page = page_of(group + 1);
#pragma unroll
        for (int first = 0; first < warp_size; first += warp_size / lanes_per_key) {
          const int lane = first + lane_id() / lanes_per_key, row = group * warp_size + lane;
          const u8* source = reinterpret_cast<u8*>(__shfl_sync(whole_warp, own_row, lane));
          if (C::tile_kv % warp_size && row >= C::tile_kv) continue;
#pragma unroll
          for (u32 at = byte; at < byte + Copy::slabs * Copy::slab_bytes; at += Copy::slab_bytes)
            copy_async(into.address(row, at), source + at, source,
                       clamp(H::stored_bytes - int(at), 0, 16));
        }
      }
      landed.expect_copies();
      __syncwarp();
      if (lane_id() == 0) landed.arrive();
    }
  }

  struct Destination {
    const Copy& tile;
    Barrier& barrier;
  };

  // A tile that needs no conversion still goes to the converters, if it has rows to clear or was
  // gathered: wgmma sees what cp.async wrote only after a proxy fence.
  INLINE Destination acquire(bool by_converters) {
    if constexpr (H::converted) {
      const auto at = copied.next();
      return {buffers.copies[at.stage], rings.copied.acquire(at)};
    } else {
      const auto at = ready.next();
      Barrier& full = rings.ready.acquire(at);
      return {buffers.tiles[at.stage], by_converters ? rings.copied.acquire(copied.next()) : full};
    }
  }

  Buffers<C, H>& buffers;
  Rings<C, H>& rings;
  typename Pipeline<C::stages>::Cursor ready;
  typename Pipeline<Buffers<C, H>::copy_stages>::Cursor copied;
};

template <class C>
INLINE void schedule_and_load_keys(const KvCache& cache, const Params& params, Shared<C>& shared) {
  Scheduler<C> scheduler(params, shared.balance);
  Loader<C, typename C::K, false> keys(shared.k, shared.k_rings);
  typename Pipeline<C::q_stages>::Cursor q_at;
  Pipeline<4>::Cursor work_at;

  for (;; q_at.advance()) {
    Barrier& described = shared.work_ring.acquire(work_at);
    WorkTile& work = shared.work_tiles[work_at.next().stage];
    const bool found = scheduler.next(work);
    if (lane_id() == 0) described.arrive();
    if (!found) break;

    Barrier& landed = shared.q_ring.acquire(q_at);
    if (lane_id() == 0) {
      const int rows = params.tile_queries.value * params.pack.value;
      landed.arrive_expecting(rows * (sizeof(shared.q[0].bytes) / C::tile_q));
      params.q_map.load_rows(shared.q[q_at.stage], 0, landed, evict_first(), work.head,
                             work.q.start + work.first_query, work.q.row);
    }
    keys.load(cache, params, work);
  }
  if (lane_id() == 0 && !shared.balance.parts_per_step) leave(*params.counters);
}

template <class C>
INLINE void load_values(const KvCache& cache, const Params& params, Shared<C>& shared) {
  Loader<C, typename C::V, true> values(shared.v, shared.v_rings);
  shared.for_each_work_tile([&](const WorkTile& work) { values.load(cache, params, work); });
}

}  // namespace jc::prefill
