// A number for each of a tile's rows of W, such as a bias, as the consumer threads hold it.
#pragma once

#include "tile.cuh"

namespace jc::gemm {

// With the tokens on N a thread has two features of a part, and holds their values. On M it has 32:
// there a warp holds the part's 128 values once, and its lanes pass them around.
template <class C, class T>
struct FeatureValues {
  static constexpr int held = C::tokens_on_n ? 2 : part_rows / warp_size;

  T of[C::parts][held];

  FeatureValues() = default;

  // A feature past the last takes the last one's value.
  template <class ReadRow>
  INLINE FeatureValues(const Params& params, const WorkTile& work, ReadRow read_row) {
#pragma unroll
    for (int part = 0; part < C::parts; ++part)
#pragma unroll
      for (int i = 0; i < held; ++i) {
        const int own = C::tokens_on_n ? part_feature_of<C>(i) : i * warp_size + lane_id();
        const int feature = min(first_feature_of<C>(work, part) + own, params.features - 1);
        of[part][i] = read_row(w_row_of<C>(params, part, feature));
      }
  }

  template <class Function>
  INLINE FeatureValues<C, float> map(Function function) const {
    FeatureValues<C, float> results;
#pragma unroll
    for (int part = 0; part < C::parts; ++part)
#pragma unroll
      for (int i = 0; i < held; ++i) results.of[part][i] = function(of[part][i]);
    return results;
  }

  // Calls `change(accumulator, its feature's value)` for each.
  template <class Change>
  INLINE void apply(Accumulators<C>& acc, Change change) const {
#pragma unroll
    for (int part = 0; part < C::parts; ++part)
#pragma unroll
      for (int f = 0; f < C::own_features; ++f) {
        T value = of[part][f * held / C::own_features];
        if constexpr (!C::tokens_on_n)
          value = __shfl_sync(whole_warp, value, part_feature_of<C>(f % 8));
#pragma unroll
        for (int t = 0; t < C::own_tokens; ++t) change(acc[part][index_of<C>(t, f)], value);
      }
  }
};

}  // namespace jc::gemm
