// Fills the ring. The value warps do this, each time that they have finished with a stage.
//
// Each warp has one group of eight rows of every tile, and four of its lanes look up each row. Rows
// that do not exist become zeros: their memory may hold NaN, which a zero weight would not remove.
#pragma once

#include "shared.cuh"
#include "widen.cuh"

namespace jc::latent {

template <class C>
class Loader {
 public:
  INLINE Loader(const Params& params, Shared& shared)
      : params(params), shared(shared), segment_index(0), has_narrow_tile(false), landed_phase(0),
        tiles_left(0) {}

  // An 8-bit tile is only copied here, and is widened in the next call.
  INLINE void fill(int stage) {
    if constexpr (C::widens) {
      if (has_narrow_tile) widen(stage == 0 ? stages - 1 : stage - 1);
      has_narrow_tile = tiles_left > 0;
    }
    if (tiles_left > 0) {
      load_keys(stage);
      if (--tiles_left == 0) segment_index = SegmentRing::after(segment_index);
    } else if (tiles_left == 0) {
      start_segment(stage);
    }
    __syncwarp();
  }

 private:
  struct RowSource {
    bool exists;
    const u8 *latent, *rotated;
  };

  INLINE void start_segment(int stage) {
    const Segment& segment = shared.segments.at[segment_index];
    tiles_left = uniform(segment.tiles);
    if (tiles_left == 0) {
      tiles_left = -1;
      return shared.full[stage].arrive();
    }
    entry = look_up(next_key());
    gather(stage, [&](int row) {
      return RowSource{row < segment.rows, params.row_of(params.q_latent, segment.first_row + row),
                       params.row_of(params.q_rotated, segment.first_row + row)};
    });
  }

  INLINE int next_key() const {
    const Segment& segment = shared.segments.at[segment_index];
    return segment.first_key + (segment.tiles - tiles_left) * tile_keys + Thread().index / 4;
  }

  INLINE int look_up(int key) const {
    const Segment& segment = shared.segments.at[segment_index];
    const int column = params.is_sparse ? key : key >> params.cache.page_shift;
    if (key >= segment.stop_key) return -1;
    return params.table[segment.request * params.table_stride + column];
  }

  INLINE void load_keys(int stage) {
    const Cache& cache = params.cache;
    const int key = next_key();
    const int page = params.is_sparse ? entry >> cache.page_shift : entry;
    const int place = cache.place_in_page(params.is_sparse ? entry : key);
    entry = look_up(key + tile_keys);  // a tile ahead, so that no copy waits for the table

    const Thread thread;
    const bool exists = u32(page) < cache.pages.pages;
    const u8 present = __reduce_or_sync(whole_warp, exists << thread.lane / 4);
    if (thread.lane == 0) shared.present[stage][thread.warp] = present;

    if constexpr (C::widens) {
      NarrowRows<C>(shared.tiles[stage], thread).copy(cache.token(page, place), shared.landed);
    } else if (params.by_tma && present == 0xff) {
      copy_by_tma(stage, uniform(page), uniform(place));
    } else {
      gather(stage, [&](int row) {
        const u8* token = cache.token(__shfl_sync(whole_warp, page, 4 * row),
                                      __shfl_sync(whole_warp, place, 4 * row));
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
      const int row = thread.warp * group_rows + first + thread.lane / 8;
      const int byte = thread.lane % 8 * 16;
      const RowSource from = source_of(row);
      const u32 to = shared.tiles[stage].address(row, byte);
      const u8* latent = opaque(from.latent + byte);
#pragma unroll
      for (int slab = 0; slab < rotated_slab; ++slab)
        copy_async(to + slab * slab_stride, latent + slab * RowGroup::slab_bytes, from.exists);
      copy_async(to + rotated_slab * slab_stride, from.rotated + byte, from.exists);
    }
    shared.full[stage].expect_copies();
    shared.full[stage].arrive();
  }

  // The blocks of a pair take alternate groups, and each copy lands in both.
  INLINE void copy_by_tma(int stage, int page, int place) {
    const u32 warp = warp_id(), to = shared_address(&shared.tiles[stage].groups[warp]);
    Barrier& full = shared.full[stage];
    full.arrive_expecting(sizeof(RowGroup) / warp_size);
    if (elect_one()) {
      if constexpr (C::cluster == 1)
        params.cache_map.load(to, full, evict_first(), 0, place, 0, page);
      else if (warp % 2 == blockIdx.x % 2)
        params.cache_map.load_to_pair(to, full, evict_first(), 0, place, 0, page);
    }
  }

  INLINE void widen(int stage) {
    shared.landed.wait(landed_phase);
    landed_phase ^= 1;
    NarrowRows<C>(shared.tiles[stage], Thread()).widen();
    shared.full[stage].arrive();
  }

  const Params& params;
  Shared& shared;
  int entry;  // of the table, for this lane's next key
  // These share a register, as the accumulators leave few.
  u32 segment_index : 3, has_narrow_tile : 1, landed_phase : 1;
  int tiles_left : 27;  // -1 once the end has been announced
};

}  // namespace jc::latent
