// The tile scheduler: from a work item's index to its expert, rows and share of K, by the counts on
// the device.
//
// An expert's tokens are cut into bands. Within a band the tokens run fastest, so the tiles that
// run at one time share their rows of X and of W in L2. Blocks claim their items from a counter,
// which keeps such tiles in step however uneven the experts are.
//
// The tiles of the last wave are split along K, where they would leave most blocks idle.
#pragma once

#include "config.cuh"

namespace jc::gemm {

// A whole warp uses it. Each lane keeps the running totals up to its own span of experts.
template <class C>
class Schedule {
  static constexpr int height = C::cluster * C::tokens, width = C::out_parts * part_rows;
  static constexpr u32 band = 2048 / height;

  // What some experts take: tiles along the tokens, and rows with their padding.
  struct Extent {
    int tiles, rows;
  };

 public:
  INLINE explicit Schedule(const Params& params)
      : params(params), claimed(blockIdx.x / C::cluster - blocks()) {
    Extent own{};
#pragma unroll 4
    for (int i = 0; i < span(); ++i) {
      const Extent next = extent_of(count_of(lane_id() * span() + i));
      own = {own.tiles + next.tiles, own.rows + next.rows};
    }
    // Counts that overrun the rows are cut, which also keeps these sums from overflowing.
    const int max_tiles = params.rows / height + params.experts;
    own = {min(own.tiles, max_tiles), min(own.rows, params.rows)};
    before = sum_of_earlier_lanes(own);
    tiles = min(__reduce_add_sync(whole_warp, own.tiles), max_tiles) * across();
    if constexpr (C::splits_k) {
      const int last_wave = tiles % blocks();
      splits = last_wave ? min(blocks() / last_wave, params.max_splits) : 1;
      whole_tiles = tiles - last_wave;
    }
  }

  INLINE WorkTile current() const {
    const int index = blocks() + uniform(claimed);
    if (index >= items()) return {-1};
    const int steps = ceil_div(params.k, C::tile_k), slot = index - whole_tiles;
    const bool is_split = C::splits_k && slot >= 0;
    WorkTile work = tile_at(is_split ? whole_tiles + slot / splits : index);
    work.splits = is_split ? splits : 1;
    work.slot = slot;
    const int share = is_split ? slot % splits : 0;
    work.first_step = share * steps / work.splits;
    work.stop_step = (share + 1) * steps / work.splits;
    return work;
  }

  // Lane 0 calls this once for each item, so the counter's last claim brings it back to zero.
  INLINE void claim_next() {
    if (C::paired || items() <= blocks() || !params.counters) claimed += blocks();
    else claimed = atomicInc(params.counters, items() - 1);
  }

 private:
  static INLINE int blocks() { return gridDim.x / C::cluster; }
  INLINE int span() const { return ceil_div(params.experts, warp_size); }
  INLINE u32 across() const { return ceil_div(params.features, width); }

  INLINE int items() const {
    return C::splits_k ? whole_tiles + (tiles - whole_tiles) * splits : tiles;
  }

  INLINE int count_of(int expert) const {
    const int count = params.count_of(min(expert, params.experts - 1));
    return expert < params.experts ? count : 0;
  }

  INLINE Extent extent_of(int count) const {
    const Divisor& tile = params.token_tile;
    return {ceil_div(count, height), int(tile.quotient(count + tile.value - 1) * tile.value)};
  }

  static INLINE Extent sum_of_earlier_lanes(Extent own) {
    return {warp_inclusive_sum(own.tiles) - own.tiles, warp_inclusive_sum(own.rows) - own.rows};
  }

  // The last lane whose tiles start at or before this one, which is the lane that holds it.
  static INLINE int lane_of(int row_tile, int first_tile) {
    return __popc(__ballot_sync(whole_warp, first_tile <= row_tile)) - 1;
  }

  // Finds the span, and then, with a lane for each of its experts, the expert.
  INLINE WorkTile tile_at(u32 index) const {
    const auto from = [](int lane, int value) { return __shfl_sync(whole_warp, value, lane); };
    const int row_tile = index / across(), owner = lane_of(row_tile, before.tiles);
    const int own_count = lane_id() < span() ? count_of(owner * span() + lane_id()) : 0;
    const Extent in_span = sum_of_earlier_lanes(extent_of(own_count));
    const int first_tile = from(owner, before.tiles) + in_span.tiles;
    const int lane = lane_of(row_tile, first_tile), count = from(lane, own_count);
    const int first_row = from(owner, before.rows) + from(lane, in_span.rows);

    u32 number = index - from(lane, first_tile) * across();
    const u32 top = number / (band * across()) * band;
    const u32 down = min(band, ceil_div(count, height) - top);
    number -= top * across();
    const int tile = (top + number % down) * C::cluster + blockIdx.x % C::cluster;
    const int first = min(first_row + tile * C::tokens, params.rows);
    const int stop = min(min(first_row + count, params.rows), first + C::tokens);
    return {owner * span() + lane, first, stop, int(number / down * width)};
  }

  const Params& params;
  int claimed;  // lane 0's: the current item, counted from the end of the first wave
  Extent before;
  int tiles, whole_tiles = 0, splits = 1;
};

}  // namespace jc::gemm
