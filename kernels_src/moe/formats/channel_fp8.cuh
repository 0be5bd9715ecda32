// e4m3 weights with a float32 scale for each row, or for each expert. The tokens are DeepSeek's FP8.
#pragma once

#include "block_fp8.cuh"

struct ChannelScales;

namespace jc::gemm {

template <class Input>
struct ChannelFp8Format : ScaledTokensFormat<Input> {
  static constexpr bool row_scales = true;

  static INLINE float row_scale(const Params& params, int expert, int row) {
    const float* of_expert = params.w_scales + expert * params.w_scales_expert_stride;
    return of_expert[row * params.w_scales_row_stride];
  }
};

}  // namespace jc::gemm
