// From a tile's accumulators to the output: scales, the gate, quantisation and the stores.
#pragma once

#include "store.cuh"

namespace jc::gemm {

template <class C>
class Epilogue {
  using Output = typename C::Output;
  using Part = float[C::part_acc];

 public:
  // The factors are read here, so that the mainloop hides their latency.
  INLINE Epilogue(const Params& params, Shared<C>& shared, WorkTile work, int warp)
      : params(params), shared(shared), work(work), warp(warp) {
    const float unit = C::Format::result_scale(params, work.expert);
    scale = unit * params.scale.of(work.expert);
    if constexpr (C::gated) gate_scale = unit * params.gate_scale.of(work.expert);
  }

  INLINE void finish(Accumulators<C>& acc, TileStore<C>& store) const {
    const int first_row = work.first_row + 16 * warp;
    const bool by_tma = !C::tokens_on_n && params.stores_by_tma && first_row + 16 <= work.stop_row;
#pragma unroll
    for (int part = 0; part < C::out_parts; ++part) {
      const int first_feature = work.first_feature + part * part_rows;
      if (first_feature >= params.features) break;
      Part& y = acc[part];
#pragma unroll
      for (int i = 0; i < C::part_acc; ++i)
        y[i] *= C::gated ? scale * silu(gate_scale * acc[C::parts - 1][i]) : scale;
      if constexpr (C::scales_output) quantize(y, first_feature);
      if (by_tma) store.take(part, y, first_row, work.first_feature);
      else store_directly(y, first_feature);
    }
  }

 private:
  static INLINE float silu(float x) { return __fdividef(x, 1 + fast_exp2(-log2_e * x)); }

  // Gives each token a scale for the part's 128 features.
  INLINE void quantize(Part& y, int first_feature) const {
    float largest[C::own_tokens] = {};
#pragma unroll
    for (int i = 0; i < C::part_acc; ++i)
      largest[own_token_of<C>(i)] = fmaxf(largest[own_token_of<C>(i)], fabsf(y[i]));
    constexpr int first_lanes = C::tokens_on_n ? 4 : 1, stop_lanes = C::tokens_on_n ? warp_size : 4;
#pragma unroll
    for (int t = 0; t < C::own_tokens; ++t)
      largest[t] = max_of_lanes<first_lanes, stop_lanes>(largest[t]);
    if constexpr (C::tokens_on_n) join_warps(largest);

    float* scales = params.out_scales + first_feature / scale_block * params.out_scales_stride;
    const bool writes = C::tokens_on_n ? own_row() == 0 : fragment_column() == 0;
    float inverses[C::own_tokens];
#pragma unroll
    for (int t = 0; t < C::own_tokens; ++t) {
      const float own = scale_for<e4m3>(largest[t]);
      const int row = work.first_row + tile_token_of<C>(t);
      if (writes && row < work.stop_row) scales[row] = own;
      inverses[t] = __fdividef(1, own);
    }
#pragma unroll
    for (int i = 0; i < C::part_acc; ++i) y[i] *= inverses[own_token_of<C>(i)];
  }

  INLINE void join_warps(float (&largest)[C::own_tokens]) const {
    using Consumers = WarpGroupBarrier<1, consumer_threads>;
#pragma unroll
    for (int t = 0; t < C::own_tokens; ++t)
      if (fragment_row() == 0) shared.magnitudes[tile_token_of<C>(t)][warp] = largest[t];
    Consumers::sync();
#pragma unroll
    for (int t = 0; t < C::own_tokens; ++t)
#pragma unroll
      for (const float other : shared.magnitudes[tile_token_of<C>(t)])
        largest[t] = fmaxf(largest[t], other);
    Consumers::sync();
  }

  INLINE void store_directly(const Part& y, int first_feature) const {
    const int row = work.first_row + token_of<C>(0), feature = first_feature + feature_of<C>(0);
    auto* out = static_cast<Bits<Output>*>(params.out) + row * params.out_row_stride +
                feature * params.out_feature_stride;
#pragma unroll
    for (int i = 0; i < C::part_acc; ++i) {
      const int m = 8 * row_half_of(i), n = column_of(i);
      const int down = C::tokens_on_n ? n : m, across = C::tokens_on_n ? m : n;
      const i64 offset = down * params.out_row_stride + across * params.out_feature_stride;
      if (down < work.stop_row - row && across < params.features - feature)
        out[offset] = bits_of<Output>(y[i]);
    }
  }

  const Params& params;
  Shared<C>& shared;
  const WorkTile work;
  const int warp;
  float scale, gate_scale;
};

}  // namespace jc::gemm
