// DeepSeek's FP8: e4m3 with a float32 scale for each 1 x 128 of X, and for each 128 x 128 of W.
#pragma once

#include "plain.cuh"

namespace jc::gemm {

// What the FP8 formats share: tokens with a scale for each 128 channels.
template <class Input>
struct ScaledTokensFormat : PlainFormat<Input> {
  static_assert(same_type<Input, e4m3>, "block scales go with e4m3");
  static constexpr bool block_scales = true;

  // The scales of a tile's part of W, one for each step. Null if there are none.
  template <class C>
  static INLINE const float* block_scales_of(const Params&, const WorkTile&, int part) {
    return nullptr;
  }

  template <class C>
  static INLINE StageScales<C> stage_scales(const Shared<C>& shared, int stage) {
    StageScales<C> own = PlainFormat<Input>::stage_scales(shared, stage);
#pragma unroll
    for (int t = 0; t < C::own_tokens; ++t) own.x[t] = shared.scales[stage][tile_token_of<C>(t)];
    return own;
  }
};

template <class Input>
struct BlockFp8Format : ScaledTokensFormat<Input> {
  using Base = ScaledTokensFormat<Input>;

  template <class C>
  static INLINE const float* block_scales_of(const Params& params, const WorkTile& work, int part) {
    const int row = w_row_of<C>(params, part, first_feature_of<C>(work, part));
    const u32 block = u32(min(row, params.w_rows - 1)) / scale_block;
    return params.w_scales + work.expert * params.w_scales_expert_stride +
           block * params.w_scales_row_stride;
  }

  template <class C>
  static INLINE StageScales<C> stage_scales(const Shared<C>& shared, int stage) {
    StageScales<C> own = Base::stage_scales(shared, stage);
#pragma unroll
    for (int part = 0; part < C::parts; ++part)
      own.w[part] = shared.scales[stage][C::tokens + part];
    return own;
  }
};

}  // namespace jc::gemm
