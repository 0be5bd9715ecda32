// The tile scheduler: from a tile's index to its expert and rows, by the counts on the device.
//
// An expert's tokens are cut into bands. Within a band the tokens run fastest, so the tiles that
// run at one time share their rows of X and of W in L2.
#pragma once

#include "../../common/ragged.cuh"
#include "config.cuh"

namespace jc::gemm {

// Every producer warp has its own. Tile indices only increase, so the search for the expert resumes
// where it stopped.
template <class C>
class Schedule {
  static constexpr int height = C::cluster * C::tokens, width = C::out_parts * part_rows;
  static constexpr u32 band = 2048 / height;

 public:
  INLINE explicit Schedule(const Params& params) : params(params) {}

  INLINE WorkTile at(int tile_index) {
    const u32 across = ceil_div(params.features, width);
    const auto down_of = [&](int expert) { return ceil_div(params.count_of(expert), height); };
    const int before = cursor.index;
    cursor.seek(tile_index, params.experts, [&](int expert) { return down_of(expert) * across; });
    if (cursor.index >= params.experts) return {-1};
    skip_experts(before, cursor.index);

    u32 number = tile_index - cursor.start;
    const u32 top = number / (band * across) * band, down = min(band, down_of(cursor.index) - top);
    number -= top * across;
    const int tile = (top + number % down) * C::cluster + blockIdx.x % C::cluster;
    const int stop = min(first_row + params.count_of(cursor.index), params.rows);
    const int first = first_row + tile * C::tokens;
    return {cursor.index, first, min(stop, first + C::tokens), int(number / down * width)};
  }

 private:
  INLINE void skip_experts(int first, int stop) {
    int rows = 0;
    for (int expert = first + lane_id(); expert < stop; expert += warp_size) {
      const int padded = ceil_div(params.count_of(expert), params.token_tile) * params.token_tile;
      rows = min(rows + padded, params.rows);
    }
    first_row = min(first_row + __reduce_add_sync(whole_warp, rows), params.rows);
  }

  const Params& params;
  RaggedCursor cursor;
  int first_row = 0;  // of the cursor's expert
};

}  // namespace jc::gemm
