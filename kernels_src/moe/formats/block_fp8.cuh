// DeepSeek's FP8: e4m3 with a float32 scale for each 1 x 128 of X, and for each 128 x 128 of W.
#pragma once

#include "plain.cuh"

namespace jc::gemm {

// What the FP8 formats share: tokens with a scale for each 128 channels.
template <class Input>
struct ScaledTokensFormat : PlainFormat<Input> {
  static_assert(same_type<Input, e4m3>, "block scales go with e4m3");
  static constexpr bool block_scales = true;

  // All producer threads call this for each stage. `source` is the thread's row of X, or -1.
  template <class C, class Scales>
  static INLINE void copy_scales(const Params& params, Scales& scales, const WorkTile&, int source,
                                 int step) {
    const int thread = threadIdx.x % warpgroup_threads;
    const float* of_step = params.x_scales + step * params.x_scales_stride;
    if (thread < C::tokens)
      copy_float_async(scales.x[thread], source < 0 ? nullptr : of_step + source);
  }

  template <class C>
  static INLINE StageScales<C> stage_scales(const Shared<C>& shared, int stage) {
    StageScales<C> own = PlainFormat<Input>::stage_scales(shared, stage);
#pragma unroll
    for (int t = 0; t < C::own_tokens; ++t) own.x[t] = shared.scales[stage].x[tile_token_of<C>(t)];
    return own;
  }
};

template <class Input>
struct BlockFp8Format : ScaledTokensFormat<Input> {
  using Base = ScaledTokensFormat<Input>;

  template <class C, class Scales>
  static INLINE void copy_scales(const Params& params, Scales& scales, const WorkTile& work,
                                 int source, int step) {
    Base::template copy_scales<C>(params, scales, work, source, step);
    const int part = int(threadIdx.x % warpgroup_threads) - warp_size;
    if (0 <= part && part < C::parts) {
      const int row = w_row_of<C>(params, part, first_feature_of<C>(work, part));
      const u32 block = u32(min(row, params.w_rows - 1)) / scale_block;
      const float* of_expert = params.w_scales + work.expert * params.w_scales_expert_stride;
      copy_float_async(scales.w[part], of_expert + block * params.w_scales_row_stride + step);
    }
  }

  template <class C>
  static INLINE StageScales<C> stage_scales(const Shared<C>& shared, int stage) {
    StageScales<C> own = Base::stage_scales(shared, stage);
#pragma unroll
    for (int part = 0; part < C::parts; ++part) own.w[part] = shared.scales[stage].w[part];
    return own;
  }
};

}  // namespace jc::gemm
