// Fills the ring. The value warps do this, each time that they have finished with a stage.
//
// Warp w of each value warpgroup looks up rows 16w to 16w + 15 of a tile, and copies half of them.
// TMA does that where they are 16 tokens of one page of a 16-bit cache. Otherwise the lanes gather
// them, with zeros for those that do not exist: their memory may hold NaN, which a weight of zero
// would not remove.
#pragma once

#include "widen.cuh"

namespace jc::latent {

template <class C>
class Loader {
  static constexpr int gathered_rows = warp_rows / value_groups;

 public:
  INLINE Loader(const Params& params, Shared& shared) : params(params), shared(shared) {}

  INLINE void fill(int stage) {
    const bool loads_keys = tiles_left > 0;
    if (loads_keys) load_keys(stage); else if (tiles_left == 0) start_segment(stage);

    // One tile's copies are under way while the one before is widened.
    if constexpr (C::widens) {
      commit_copies();
      if (has_narrow_tile) widen(stage == 0 ? stages - 1 : stage - 1);
      has_narrow_tile = loads_keys;
    }
    if (loads_keys && --tiles_left == 0) ++number;
    __syncwarp();
  }

 private:
  // Where the key of a lane is. Both halves of the warp have the same 16.
  struct Place {
    int page, token;
  };

  struct RowSource {
    bool exists;
    const u8 *latent, *rotated;
  };

  // The first of the tile's rows that a warp gathers.
  static INLINE int first_gathered(Thread thread) {
    return thread.first_row + thread.group * gathered_rows;
  }

  static INLINE int narrow_row(Thread thread) { return first_gathered(thread) + thread.lane / 4; }

  INLINE void start_segment(int stage) {
    const Segment& segment = shared.segment(number);
    tiles_left = uniform(segment.tiles);
    if (tiles_left == 0) {
      tiles_left = -1;
      return shared.ring.full[stage].arrive();
    }
    const Thread thread;
    key = segment.first_key + thread.first_row + thread.lane % warp_rows;
    entry = look_up();
    gather(stage, [&](int row) {
      return RowSource{row < segment.rows, params.row_of(params.q_latent, segment.first_row + row),
                       params.row_of(params.q_rotated, segment.first_row + row)};
    });
  }

  INLINE int look_up() const {
    const Segment& segment = shared.segment(number);
    const int column = params.is_sparse ? key : key >> params.cache.page_shift;
    return key < segment.stop_key ? params.table[segment.request * params.table_stride + column] : -1;
  }

  // The table is read a tile ahead, so that no copy waits for it.
  INLINE Place next_place() {
    const Cache& cache = params.cache;
    const Place place{params.is_sparse ? entry >> cache.page_shift : entry,
                      cache.place_in_page(params.is_sparse ? entry : key)};
    key += tile_keys;
    entry = look_up();
    return place;
  }

  INLINE void load_keys(int stage) {
    const Place place = next_place();
    const u16 present = __ballot_sync(whole_warp, u32(place.page) < params.cache.pages.pages);
    const Thread thread;
    if (thread.group == 0 && thread.lane == 0)
      shared.present[stage][thread.first_row / warp_rows] = present;
    const auto token_in = [&](int row) {
      return params.cache.token(__shfl_sync(whole_warp, place.page, row, warp_rows),
                                __shfl_sync(whole_warp, place.token, row, warp_rows));
    };

    if constexpr (C::widens) {
      const int row = narrow_row(thread);
      NarrowRow<C>(shared.tiles[stage], row).start_copy(token_in(row));
    } else if (params.by_tma && present == 0xffff) {
      copy_by_tma(stage, {uniform(place.page), uniform(place.token)});
    } else {
      gather(stage, [&](int row) {
        const u8* token = token_in(row);
        return RowSource{token != nullptr, token, token + 2 * latent_channels};
      });
    }
  }

  // Eight lanes copy each row of 16-bit values.
  template <class SourceOf>
  INLINE void gather(int stage, SourceOf source_of) {
#pragma unroll 1
    for (int first = 0; first < gathered_rows; first += 4) {
      const Thread thread;
      const int row = first_gathered(thread) + first + thread.lane / 8, byte = thread.lane % 8 * 16;
      const RowSource from = source_of(row);
      const u32 to = shared.tiles[stage].address(row, byte);
      const u8* latent = opaque(from.latent + byte);
#pragma unroll
      for (int slab = 0; slab < rotated_slab; ++slab)
        copy_async(to + slab * slab_stride, latent + slab * Tile::slab_bytes,
                   from.exists);
      copy_async(to + rotated_slab * slab_stride, from.rotated + byte, from.exists);
    }
    shared.ring.full[stage].expect_copies();
    shared.ring.full[stage].arrive();
  }

  // The warps of the cluster that have these rows take the slabs in turn, for both of its blocks.
  INLINE void copy_by_tma(int stage, Place first) {
    constexpr int sharers = value_groups * C::cluster;
    const u64 policy = EVICT ? evict_first() : evict_normal();
    const u32 warp = warp_id(), turn = (warp / 4 + blockIdx.x * value_groups + warp) % sharers;
    Barrier& full = shared.ring.full[stage];
    if (elect_one()) {
      arrive_many(full, warp_size - 1);
      full.arrive_expecting(gathered_rows * Tile::row_bytes);
#pragma unroll
      for (int first_slab = 0; first_slab < Tile::slabs; first_slab += sharers) {
        const int slab = first_slab + turn;
        if (slab >= Tile::slabs) break;
        const u32 to = shared.tiles[stage].box_address(warp % 4 * warp_rows, slab);
        const int channel = slab * Tile::slab_columns;
        if constexpr (C::cluster == 1)
          params.cache_map.load(to, full, policy, channel, first.token, first.page, 0);
        else
          load_to_pair(params.cache_map, to, full, policy, channel, first.token, first.page, 0);
      }
      // Where the tensor cores are the limit, the ring is too short to hide DRAM's latency.
      if (PREFETCH && turn == 0)
        if (const u8* next = params.cache.token(entry, params.cache.place_in_page(key)))
          prefetch_to_l2(next, warp_rows * Tile::row_bytes, PREFETCH == 2 ? evict_normal() : policy);
    }
    __syncwarp();
  }

  INLINE void widen(int stage) {
    wait_for_copy_groups<1>();
    NarrowRow<C>(shared.tiles[stage], narrow_row({})).widen();
    shared.ring.full[stage].arrive();
  }

  const Params& params;
  Shared& shared;
  u32 number = 0;      // of the segment
  int tiles_left = 0;  // -1 once the end has been announced
  int key, entry;      // this lane's next key, and the table's entry for it
  bool has_narrow_tile = false;
};

}  // namespace jc::latent
