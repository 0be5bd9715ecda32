// Finds a row tile's band from the experts' sizes, where no list has it.
#pragma once

#include "params.cuh"

namespace jc::gemm {

// A whole warp uses it. Each lane keeps the running totals up to its own span of experts.
template <int Height>
class BandSearch {
  struct Extent {
    int tiles, rows;  // the rows with their padding
  };

 public:
  // Returns how many row tiles there are.
  INLINE int start(const Params& params) {
    Extent own{};
#pragma unroll 4
    for (int i = 0; i < span(params); ++i) {
      const Extent next = extent_of(params, count_of(params, lane_id() * span(params) + i));
      own = {own.tiles + next.tiles, own.rows + next.rows};
    }
    // Counts that overrun the rows are cut, which also keeps these sums from overflowing.
    const int max_tiles = params.rows / Height + params.experts;
    own = {min(own.tiles, max_tiles), min(own.rows, params.rows)};
    before = sum_of_earlier_lanes(own);
    return min(__reduce_add_sync(whole_warp, own.tiles), max_tiles);
  }

  // Finds the span, and then, with a lane for each of its experts, the expert.
  INLINE Band find(const Params& params, int row_tile) const {
    const auto from = [](int lane, int value) { return __shfl_sync(whole_warp, value, lane); };
    const int owner = lane_of(row_tile, before.tiles), first_expert = owner * span(params);
    const int count = lane_id() < span(params) ? count_of(params, first_expert + lane_id()) : 0;
    const Extent in_span = sum_of_earlier_lanes(extent_of(params, count));
    const int own_first_tile = from(owner, before.tiles) + in_span.tiles;
    const int lane = lane_of(row_tile, own_first_tile), first_tile = from(lane, own_first_tile);
    const int first_row = from(owner, before.rows) + from(lane, in_span.rows);
    const Band expert{first_expert + lane, first_row, first_row + from(lane, count), first_tile};
    return band_within(expert, row_tile, Height);
  }

 private:
  static INLINE int span(const Params& params) { return ceil_div(params.experts, warp_size); }

  static INLINE int count_of(const Params& params, int expert) {
    const int count = params.count_of(min(expert, params.experts - 1));
    return expert < params.experts ? count : 0;
  }

  static INLINE Extent extent_of(const Params& params, int count) {
    const Divisor& tile = params.token_tile;
    return {ceil_div(count, Height), int(tile.quotient(count + tile.value - 1) * tile.value)};
  }

  static INLINE Extent sum_of_earlier_lanes(Extent own) {
    return {warp_inclusive_sum(own.tiles) - own.tiles, warp_inclusive_sum(own.rows) - own.rows};
  }

  // The last lane whose tiles start at or before this one, which is the lane that holds it.
  static INLINE int lane_of(int row_tile, int first_tile) {
    return __popc(__ballot_sync(whole_warp, first_tile <= row_tile)) - 1;
  }

  Extent before;
};

}  // namespace jc::gemm
