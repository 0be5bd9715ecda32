// The two loading warps. One copies Q and K. The other copies V.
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

  // Calls `before` with each tile's first key.
  template <class Before>
  INLINE void load(const KvCache& cache, const Params& params, const WorkTile& work,
                   Before before) {
    if (cache.is_gathered()) gather(cache, work, before);
    else copy_boxes(cache, params, work, before);
  }

 private:
  // By TMA. A lane has one box of each tile. The table is not read for boxes of no valid key.
  template <class Before>
  INLINE void copy_boxes(const KvCache& cache, const Params& params, const WorkTile& work,
                         Before before) {
    const int row = lane_id() * cache.box_tokens;
    const int box_bytes = cache.box_tokens * Copy::slabs * Copy::slab_bytes;
    ScaleReader reader;
#pragma unroll 1
    for (int key = work.last_key; key >= work.first_key; key -= C::tile_kv) {
      before(key);
      const bool mine = row < C::tile_kv && key + row < work.valid_end &&
                        key + row + cache.box_tokens > work.valid_begin;
      const int owner = params.kv.cu_seqlens ? 0 : work.request;
      const auto place = mine ? cache.locate(owner, work.kv_start + key + row) : KvCache::Place{};
      const int bytes = __popc(__ballot_sync(whole_warp, mine)) * box_bytes;

      constexpr bool scaled = C::block_scales && !IsV;
      const TileScales scales = scaled ? reader.next(params, work, key) : TileScales{};
      TileScales& slot = rings.scales[ready.stage];
      const auto [into, landed] = acquire(IsV && !work.template has_only_valid_keys<C>(key));
      // DRAM is faster with two large copies in flight than with three, so one buffer stays free.
      if (!H::converted && C::stages == 3 && work.has_keys_alone) rings.ready.acquire(ready);
      if (scaled && lane_id() == 0) slot = scales;
      if (lane_id() == 0) landed.arrive_expecting(bytes);
      __syncwarp();
      if (mine)
        (IsV ? cache.v_map : cache.k_map)
            .load_rows(into, row, landed, work.key_policy, place.token, work.kv_head,
                       IsV ? place.v_page : place.k_page);
    }
  }

  // By cp.async, for pages too small for TMA. A lane looks up one key of each 32, and each copy
  // instruction covers one slab of a few keys. Keys that are not valid become zeros. The lanes
  // trade 32-bit offsets in units of 16 bytes, so K and V may each span 64 GiB.
  template <class Before>
  INLINE void gather(const KvCache& cache, const WorkTile& work, Before before) {
    constexpr u32 lanes_per_key = Copy::slab_bytes / 16, groups = ceil_div(C::tile_kv, warp_size);
    const KvCache::Half& half = IsV ? cache.v : cache.k;
    const u32 byte = lane_id() % lanes_per_key * 16, no_row = ~0u;
    const auto units = [](i64 bytes) { return u32(bytes >> 4); };
    const u8* first_byte = opaque(half.address + byte);
#pragma unroll 1
    for (int key = work.last_key; key >= work.first_key; key -= C::tile_kv) {
      before(key);
      const u32 token = key + lane_id() & half.page_tokens - 1;
      const u32 in_page = work.kv_head * units(half.head_stride) + token * units(half.token_stride);
      int pages[groups];
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        const int own = key + group * warp_size + lane_id();
        const bool valid = work.valid_begin <= own && own < work.valid_end;
        const auto place = valid ? cache.locate(work.request, own) : KvCache::Place{};
        pages[group] = !valid ? -1 : IsV ? place.v_page : place.k_page;
      }
      const auto [into, landed] = acquire(true);
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        const u32 page = pages[0];
        const u32 own_offset =
            page < half.pages ? page * units(half.page_stride) + in_page : no_row;
#pragma unroll
        for (int i = 1; i < groups; ++i) pages[i - 1] = pages[i];
        const u32 first_row = group * warp_size + lane_id() / lanes_per_key * lanes_per_key;
        const u32 first_address = into.address(first_row, byte);
#pragma unroll
        for (int i = 0; i < lanes_per_key; ++i) {
          const u32 offset = __shfl_sync(whole_warp, own_offset, i, lanes_per_key);
          const u8* source = first_byte + 16ull * offset;
          const u32 destination = Copy::rows_on(first_address, i);
          if (C::tile_kv % warp_size && first_row >= C::tile_kv) continue;
#pragma unroll
          for (int slab = 0; slab < Copy::slabs; ++slab) {
            const int start = slab * Copy::slab_bytes;
            const bool is_whole = start + Copy::slab_bytes <= H::stored_bytes;
            copy_async(destination + start * C::tile_kv, source + start, offset != no_row,
                       is_whole ? 16 : clamp(H::stored_bytes - start - int(byte), 0, 16));
          }
        }
      }
      landed.arrive_after_copies();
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
INLINE void load_queries_and_keys(const KvCache& cache, const Params& params, Shared<C>& shared) {
  Loader<C, typename C::K, false> keys(shared.k, shared.k_rings);
  const auto load = [&](const WorkTile& work, u32 number) {
    const auto at = shared.q_ring.after(number);
    Barrier& landed = shared.q_ring.acquire(at);
    if (lane_id() == 0) {
      const int rows = params.tile_queries.value * params.pack.value;
      landed.arrive_expecting(rows * (sizeof(shared.q[0].bytes) / C::tile_q));
      params.q_map.load_rows(shared.q[at.stage], 0, landed, evict_first(), work.head,
                             work.q.start + work.first_query, work.q.row);
    }
    keys.load(cache, params, work, [&](int key) {
      const bool nears_end = key == min(work.first_key + C::tile_kv, work.last_key);
      if constexpr (C::scheduler_warp) shared.work_wanted.arrive_if(nears_end && lane_id() == 0);
    });
  };
  if constexpr (C::scheduler_warp) {
    shared.for_each_work_tile(load);
  } else {
    // It counts in shared memory, which leaves the scheduler a register.
    while (schedule_next(params, shared)) {
      const u32 number = shared.progress.tiles_taken - 1;
      load(shared.work_tile(number), number);
    }
  }
}

template <class C>
INLINE void load_values(const KvCache& cache, const Params& params, Shared<C>& shared) {
  Loader<C, typename C::V, true> values(shared.v, shared.v_rings);
  shared.for_each_work_tile(
      [&](const WorkTile& work, u32) { values.load(cache, params, work, [](int) {}); });
}

}  // namespace jc::prefill
