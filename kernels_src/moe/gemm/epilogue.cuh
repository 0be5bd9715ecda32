// From a tile's accumulators to the output: scales, biases, activation, quantisation and stores.
#pragma once

#include "activation.cuh"
#include "feature_values.cuh"
#include "store.cuh"

namespace jc::gemm {

template <class C>
class Epilogue {
  using Format = typename C::Format;
  using Output = typename C::Output;
  using Part = float[C::part_acc];

 public:
  // The factors are read here, so that the mainloop hides their latency. So are the biases, where
  // a thread has few.
  INLINE Epilogue(const Params& params, Shared<C>& shared, WorkTile work, int warp)
      : params(params), shared(shared), work(work), warp(warp) {
#pragma unroll
    for (int part = 0; part < C::parts; ++part) {
      const ExpertScale& own = C::gated && part ? params.gate_scale : params.scale;
      scales[part] = own.of(work.expert) *
                     Format::result_scale(params, work.expert, half_of<C>(params, part));
    }
    if constexpr (C::tokens_on_n) {
      early_scales = read_row_scales();
      if (params.bias) early_biases = read_biases();
    }
  }

  INLINE void finish(Accumulators<C>& acc, TileStore<C>& store) const {
    apply_scales(acc);
    if (C::routed && params.row_weights) apply_row_weights(acc);
    if (params.bias) add_biases(acc);
    activate<C>(params.activation, acc);

    const int first_row = work.first_row + 16 * warp, needed = params.owns_padding ? 1 : 16;
    const bool by_tma =
        !C::tokens_on_n && params.stores_by_tma && first_row + needed <= work.stop_row;
#pragma unroll
    for (int part = 0; part < C::out_parts; ++part) {
      const int first_feature = work.first_feature + part * part_rows;
      if (first_feature >= params.features) break;
      if (!C::tokens_on_n && first_row >= work.stop_row) break;
      if constexpr (C::scales_output) quantize(acc[part], first_feature);
      if (by_tma) store.take(part, acc[part], first_row, work.first_feature);
      else store_directly(acc[part], first_feature);
    }
  }

 private:
  INLINE FeatureValues<C, float> read_row_scales() const {
    return {params, work, [&](int row) { return Format::row_scale(params, work.expert, row); }};
  }

  INLINE FeatureValues<C, u32> read_biases() const {
    const u16* of_expert = params.bias + i64(work.expert) * params.w_rows;
    return {params, work, [&](int row) { return of_expert[row]; }};
  }

  INLINE void apply_scales(Accumulators<C>& acc) const {
#pragma unroll
    for (int part = 0; part < C::parts; ++part)
#pragma unroll
      for (float& y : acc[part]) y *= scales[part];
    if constexpr (Format::row_scales)
      (C::tokens_on_n ? early_scales : read_row_scales()).apply(acc, [](float& y, float scale) {
        y *= scale;
      });
  }

  INLINE void add_biases(Accumulators<C>& acc) const {
    const auto stored = C::tokens_on_n ? early_biases : read_biases();
    const auto biases = stored.map([&](u32 bits) {
      return params.bias_is_f16 ? unpack<f16>(bits).x : unpack<bf16>(bits).x;
    });
    biases.apply(acc, [](float& y, float bias) { y += bias; });
  }

  INLINE void apply_row_weights(Accumulators<C>& acc) const {
#pragma unroll
    for (int t = 0; t < C::own_tokens; ++t) {
      const int row = work.first_row + tile_token_of<C>(t);
      const float weight = row < work.stop_row ? params.row_weights[row] : 0;
#pragma unroll
      for (Part& y : acc)
#pragma unroll
        for (int f = 0; f < C::own_features; ++f) y[index_of<C>(t, f)] *= weight;
    }
  }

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

    float* of_rows = params.out_scales + first_feature / scale_block * params.out_scales_stride;
    const bool writes = C::tokens_on_n ? own_row() == 0 : fragment_column() == 0;
    float inverses[C::own_tokens];
#pragma unroll
    for (int t = 0; t < C::own_tokens; ++t) {
      const float own = scale_for<e4m3>(largest[t]);
      const int row = work.first_row + tile_token_of<C>(t);
      if (writes && row < work.stop_row) of_rows[row] = own;
      inverses[t] = __fdividef(1, own);
    }
#pragma unroll
    for (int i = 0; i < C::part_acc; ++i) y[i] *= inverses[own_token_of<C>(i)];
  }

  INLINE void join_warps(float (&largest)[C::own_tokens]) const {
#pragma unroll
    for (int t = 0; t < C::own_tokens; ++t)
      if (fragment_row() == 0) shared.magnitudes[tile_token_of<C>(t)][warp] = largest[t];
    ConsumerBarrier::sync();
#pragma unroll
    for (int t = 0; t < C::own_tokens; ++t)
#pragma unroll
      for (const float other : shared.magnitudes[tile_token_of<C>(t)])
        largest[t] = fmaxf(largest[t], other);
    ConsumerBarrier::sync();
  }

  // An arranged output has its rows padded by zeros.
  INLINE void store_directly(const Part& y, int first_feature) const {
    const bool arranges = Format::widens_weights && params.arranges_output;
    const int row = work.first_row + token_of<C>(0), feature = first_feature + feature_of<C>(0);
    const int width = arranges ? ceil_div(params.features, 64) * 64 : params.features;
    const int spread = arranges ? arranged_place(8) / 8 : 1;
    auto* out = static_cast<Bits<Output>*>(params.out) + row * params.out_row_stride +
                (arranges ? arranged_place(feature) : feature) * params.out_feature_stride;
#pragma unroll
    for (int i = 0; i < C::part_acc; ++i) {
      const int m = 8 * row_half_of(i), n = column_of(i);
      const int down = C::tokens_on_n ? n : m, across = C::tokens_on_n ? m : n;
      const i64 offset = down * params.out_row_stride + across * spread * params.out_feature_stride;
      const bool pads = Format::widens_weights && across >= params.features - feature;
      if (down < work.stop_row - row && across < width - feature)
        out[offset] = bits_of<Output>(pads ? 0 : y[i]);
    }
  }

  const Params& params;
  Shared<C>& shared;
  const WorkTile work;
  const int warp;
  float scales[C::parts];
  FeatureValues<C, float> early_scales;
  FeatureValues<C, u32> early_biases;
};

}  // namespace jc::gemm
