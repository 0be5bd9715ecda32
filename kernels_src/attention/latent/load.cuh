// Fills the ring. The value warps do this, each time that they have finished with a stage.
//
// Each warp has one group of eight rows of every tile, and four of its lanes look up each row. Rows
// that do not exist become zeros: their memory may hold NaN, which a weight of zero would not remove.
#pragma once

#include "widen.cuh"
#include "widen_old.cuh"

namespace jc::latent {

template <class C>
class Loader {
 public:
  INLINE Loader(const Params& params, Shared& shared) : params(params), shared(shared) {}

  INLINE void fill(int stage) {
    const bool loads_keys = tiles_left > 0;
    const bool tr = number == 0 && tiles_left == 12;
    const int before = stage == 0 ? stages - 1 : stage - 1;
    if (tr) MARK(10);
    if (number == 0 && tiles_left == 11) MARK(14);
    if constexpr (C::widens && FIRST) if (has_narrow_tile) widen(before, tr);
    if (loads_keys) load_keys(stage); else if (tiles_left == 0) start_segment(stage);
    if (tr) MARK(11);

    // One tile's copies are under way while the one before is widened.
    if constexpr (C::widens) {
      if (!BULK) commit_copies();
      if (!FIRST && has_narrow_tile) widen(before, tr);
      has_narrow_tile = loads_keys;
    }
    if (tr) MARK(13);
    if (loads_keys && --tiles_left == 0) number = next_segment_index(number);
    __syncwarp();
  }

 private:
  struct Place {
    int page, token;
  };

  struct RowSource {
    bool exists;
    const u8 *latent, *rotated;
  };

  INLINE void start_segment(int stage) {
    const Segment& segment = shared.segment(number);
    tiles_left = uniform(segment.tiles);
    if (tiles_left == 0) {
      tiles_left = -1;
      return shared.ring.full[stage].arrive();
    }
    key = segment.first_key + Thread().index / 4;
    entry = look_up();
    gather(stage, [&](int row) {
      return RowSource{row < segment.rows, params.row_of(params.q_latent, segment.first_row + row),
                       params.row_of(params.q_rotated, segment.first_row + row)};
    });
  }

  INLINE int look_up() const {
    const Segment& segment = shared.segment(number);
    const int column = params.is_sparse ? key : key >> params.cache.page_shift;
    if (key >= segment.stop_key) return -1;
    return params.table[segment.request * params.table_stride + column];
  }

  INLINE Place place() const {
    const Cache& cache = params.cache;
    return {params.is_sparse ? entry >> cache.page_shift : entry,
            cache.place_in_page(params.is_sparse ? entry : key)};
  }

  INLINE void load_keys(int stage) {
    const Place own = place();
    key += tile_keys;
    entry = look_up();  // a tile ahead, so that no copy waits for the table

    const Thread thread;
    const bool exists = u32(own.page) < params.cache.pages.pages;
    const u8 present = __reduce_or_sync(whole_warp, exists << thread.lane / 4);
    if (thread.lane == 0) shared.present[stage][thread.index / warp_size] = present;

    if constexpr (C::widens) {
      const u8* token = params.cache.token(own.page, own.token);
      if (BULK) NarrowRows<C>(shared.tiles[stage], thread).start_copies(token, shared.ring.empty[stage]);
      else NarrowRow<C>(shared.tiles[stage], thread.index / 4).start_copy(token);
    } else if (params.by_tma && present == 0xff) {
      copy_by_tma(stage, {uniform(own.page), uniform(own.token)});
    } else {
      gather(stage, [&](int row) {
        const u8* token = params.cache.token(__shfl_sync(whole_warp, own.page, 4 * row),
                                             __shfl_sync(whole_warp, own.token, 4 * row));
        return RowSource{token != nullptr, token, token + 2 * latent_channels};
      });
    }
  }

  // Eight lanes copy each row of 16-bit values.
  template <class SourceOf>
  INLINE void gather(int stage, SourceOf source_of) {
#pragma unroll 1
    for (int first = 0; first < group_rows; first += 4) {
      const Thread thread;
      const int row = thread.index / warp_size * group_rows + first + thread.lane / 8;
      const int byte = thread.lane % 8 * 16;
      const RowSource from = source_of(row);
      const u32 to = shared.tiles[stage].address(row, byte);
      const u8* latent = opaque(from.latent + byte);
#pragma unroll
      for (int slab = 0; slab < rotated_slab; ++slab)
        copy_async(to + slab * slab_stride, latent + slab * RowGroup::slab_bytes, from.exists);
      copy_async(to + rotated_slab * slab_stride, from.rotated + byte, from.exists);
    }
    shared.ring.full[stage].expect_copies();
    shared.ring.full[stage].arrive();
  }

  // The blocks of a pair take alternate groups, and each copy lands in both.
  INLINE void copy_by_tma(int stage, Place first) {
    const u64 policy = EVICT ? evict_first() : evict_normal();
    const u32 warp = warp_id(), to = shared_address(&shared.tiles[stage].groups[warp]);
    Barrier& full = shared.ring.full[stage];
    if (elect_one()) {
      arrive_many(full, warp_size - 1);
      full.arrive_expecting(sizeof(RowGroup));
      if constexpr (C::cluster == 1)
        params.cache_map.load(to, full, policy, 0, first.token, 0, first.page);
      else if (warp % 2 == blockIdx.x % 2)
        load_to_pair(params.cache_map, to, full, policy, 0, first.token, 0, first.page);
    }
    __syncwarp();
  }

  INLINE void widen(int stage, bool tr) {
    const Thread thread;
    if (BULK) {
      shared.ring.empty[stage].wait(landed_phases >> stage & 1);
      landed_phases ^= 1 << stage;
      if (tr) MARK(12);
      const u8 present = shared.present[stage][thread.index / warp_size];
      NarrowRows<C>(shared.tiles[stage], thread).widen(present >> thread.lane / 4 & 1);
    } else {
      wait_for_copy_groups<!FIRST>();
      if (tr) MARK(12);
      NarrowRow<C>(shared.tiles[stage], thread.index / 4).widen();
    }
    shared.ring.full[stage].arrive();
    if (PREFETCH && tiles_left > 1) {
      const Place next = place();
      if (const u8* token = params.cache.token(next.page, next.token)) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(token + thread.lane % 4 * 128));
        if (thread.lane % 4 < 2) asm volatile("prefetch.global.L2 [%0];" ::"l"(token + 512 + thread.lane % 4 * 128));
      }
    }
  }

  const Params& params;
  Shared& shared;
  u32 number = 0;      // of the segment
  int tiles_left = 0;  // -1 once the end has been announced
  int key, entry;      // this lane's next key, and the table's entry for it
  bool has_narrow_tile = false;
  u32 landed_phases = 0;  // a bit for each stage
};

}  // namespace jc::latent
