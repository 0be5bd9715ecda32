// A work tile, and where a thread's accumulators lie in it.
#pragma once

#include "../../common/wgmma.cuh"
#include "params.cuh"

namespace jc::gemm {

// A tile is some tokens times one or two parts of 128 rows of W. Gated, the second is the gate.
constexpr int part_rows = 128;
constexpr int consumer_warps = 8, consumer_threads = consumer_warps * warp_size;

// A tile's rows are [first_row, stop_row), which may be none.
struct WorkTile {
  int expert;  // -1 when all is done
  int first_row, stop_row, first_feature;
};

template <class C>
INLINE int w_row_of(const Params& params, const WorkTile& work, int part) {
  if (C::gated) return work.first_feature + (part ? params.gate_row : params.up_row);
  return work.first_feature + part * part_rows;
}

// Where one of a consumer thread's accumulators lies in a part.
template <class C>
INLINE int token_of(int index) {
  return C::tokens_on_n ? fragment_column() + column_of(index) : own_row() + 8 * row_half_of(index);
}

template <class C>
INLINE int feature_of(int index) {
  return C::tokens_on_n ? own_row() + 8 * row_half_of(index) : fragment_column() + column_of(index);
}

// Which of the thread's own tokens an accumulator belongs to, and that token's place in the tile.
template <class C>
INLINE constexpr int own_token_of(int index) {
  return C::tokens_on_n ? index / 4 * 2 + index % 2 : row_half_of(index);
}

template <class C>
INLINE int tile_token_of(int own_token) {
  return token_of<C>(C::tokens_on_n ? own_token / 2 * 4 + own_token % 2 : 2 * own_token);
}

template <class C>
using Accumulators = float[C::parts][C::part_acc];

}  // namespace jc::gemm
