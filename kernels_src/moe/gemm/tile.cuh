// A work tile, and where a thread's accumulators lie in it.
#pragma once

#include "../../common/wgmma.cuh"
#include "params.cuh"

namespace jc::gemm {

// A tile is some tokens times one or two parts of 128 rows of W. Gated, the second is the gate.
constexpr int part_rows = 128;
constexpr int consumer_warps = 8, consumer_threads = consumer_warps * warp_size;

INLINE int producer_thread() { return threadIdx.x % warpgroup_threads; }

// A tile's rows are [first_row, stop_row), which may be none.
struct alignas(16) WorkTile {
  int expert;  // -1 when all is done
  int first_row, stop_row, first_feature;

  // Its share of K. Where `splits` blocks share a tile, `slot` numbers all such tiles' shares.
  int first_step, stop_step, splits, slot;
  int row_tile;
};

// a / b for an a under 2^20, in a fraction of an integer division's time.
INLINE int small_quotient(int a, int b) { return __fdividef(a + 0.5f, b); }

// The row of X behind a token of the tile; -1 for none. Padding's routes are never read.
template <class C>
INLINE int source_row_of(const Params& params, const WorkTile& work, int token) {
  const int row = work.first_row + token;
  if (row >= work.stop_row) return -1;
  const int source = C::routed ? params.route_map[row] : row;
  return source < params.x_rows ? source : -1;
}

// Which half of W a part comes from, and the first of its features.
template <class C>
INLINE int half_of(const Params& params, int part) {
  return C::gated ? params.gate_half ^ 1 ^ part : 0;
}

template <class C>
INLINE int first_feature_of(const WorkTile& work, int part) {
  return work.first_feature + (C::gated ? 0 : part * part_rows);
}

// The row of an expert's W that gives a feature of a part.
template <class C>
INLINE int w_row_of(const Params& params, int part, int feature) {
  if (!C::gated) return feature;
  return half_of<C>(params, part) * params.half_step + feature * params.feature_step;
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

// A thread has an accumulator for each of its own tokens with each of its own features.
template <class C>
INLINE constexpr int index_of(int own_token, int own_feature) {
  const int m = C::tokens_on_n ? own_feature : own_token;
  const int n = C::tokens_on_n ? own_token : own_feature;
  return n / 2 * 4 + 2 * m + n % 2;
}

template <class C>
INLINE constexpr int own_token_of(int index) {
  return C::tokens_on_n ? index / 4 * 2 + index % 2 : row_half_of(index);
}

// Where those lie in the tile, and in the part.
template <class C>
INLINE int tile_token_of(int own_token) {
  return token_of<C>(index_of<C>(own_token, 0));
}

template <class C>
INLINE int part_feature_of(int own_feature) {
  return feature_of<C>(index_of<C>(0, own_feature));
}

template <class C>
using Accumulators = float[C::parts][C::part_acc];

template <class C>
INLINE auto& flat(Accumulators<C>& acc) {
  return reinterpret_cast<float(&)[C::parts * C::part_acc]>(acc);
}

using ConsumerBarrier = WarpGroupBarrier<1, consumer_threads>;

}  // namespace jc::gemm
