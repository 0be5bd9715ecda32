// DeepSeek's FP8: e4m3 with a float32 scale for each 1 x 128 of X, and for each 128 x 128 of W.
#pragma once

#include "plain.cuh"

namespace jc::gemm {

template <class Input>
struct BlockFp8Format : PlainFormat<Input> {
  static_assert(same_type<Input, e4m3>, "block scales go with e4m3");
  static constexpr bool block_scales = true;

  // All producer threads call this for each stage. `source` is the thread's row of X, or -1.
  template <class C, class Scales>
  static INLINE void copy_scales(const Params& params, Scales& scales, const WorkTile& work,
                                 int source, int step) {
    const int thread = threadIdx.x % warpgroup_threads;
    const float* of_step = params.x_scales + step * params.x_scales_stride;
    if (thread < C::tokens)
      copy_float_async(scales.x[thread], source < 0 ? nullptr : of_step + source);
    if (const int part = thread - warp_size; 0 <= part && part < C::parts) {
      const int block = min(w_row_of<C>(params, work, part) / scale_block, params.w_scale_rows - 1);
      const i64 row = work.expert * params.w_scale_rows + block;
      const float* of_row = params.w_scales + row * ceil_div(params.k, scale_block);
      copy_float_async(scales.w[part], of_row + step);
    }
  }

  template <class C>
  static INLINE StageScales<C> stage_scales(const Shared<C>& shared, int stage) {
    const auto& all = shared.scales[stage];
    StageScales<C> own;
#pragma unroll
    for (int t = 0; t < C::own_tokens; ++t) own.x[t] = all.x[tile_token_of<C>(t)];
#pragma unroll
    for (int part = 0; part < C::parts; ++part) own.w[part] = all.w[part];
    return own;
  }
};

}  // namespace jc::gemm
