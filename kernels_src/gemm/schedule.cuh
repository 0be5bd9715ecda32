// Numbers the tiles of all experts, from the counts on the device.
//
// An expert's tokens are cut into bands. Within a band the tokens run fastest, so the tiles that
// run at one time share their rows of X and of W in L2.
#pragma once

#include "../common/ragged.cuh"
#include "config.cuh"

namespace jc::gemm {

// Every producer warp walks its own copy. Tickets must not fall.
template <class C>
class Schedule {
  static constexpr int height = C::cluster * C::tokens, width = C::out_parts * part_rows;
  static constexpr u32 band = 2048 / height;

 public:
  INLINE explicit Schedule(const Params& params) : params(params) {}

  INLINE Work at(int ticket) {
    const u32 across = ceil_div(params.features, width);
    const auto down_of = [&](int expert) { return ceil_div(params.count_of(expert), height); };
    const int before = seeker.index;
    seeker.seek(ticket, params.experts, [&](int expert) { return down_of(expert) * across; });
    if (seeker.index >= params.experts) return {-1};
    pass_experts(before, seeker.index);

    u32 number = ticket - seeker.start;
    const u32 top = number / (band * across) * band, down = min(band, down_of(seeker.index) - top);
    number -= top * across;
    const int tile = (top + number % down) * C::cluster + blockIdx.x % C::cluster;
    const int stop = min(first_row + params.count_of(seeker.index), params.rows);
    const int first = first_row + tile * C::tokens;
    return {seeker.index, first, min(stop, first + C::tokens), int(number / down * width)};
  }

 private:
  INLINE void pass_experts(int first, int stop) {
    int rows = 0;
    for (int expert = first + lane_id(); expert < stop; expert += warp_size) {
      const int padded = ceil_div(params.count_of(expert), params.token_tile) * params.token_tile;
      rows = min(rows + padded, params.rows);
    }
    first_row = min(first_row + __reduce_add_sync(whole_warp, rows), params.rows);
  }

  const Params& params;
  Seeker seeker;
  int first_row = 0;  // of the seeker's expert
};

}  // namespace jc::gemm
