// What a launch passes.
#pragma once

#include "../../common/numeric.cuh"
#include "../../common/tma.cuh"

namespace jc::gemm {

constexpr int max_experts = 512;
constexpr int scale_block = 128;  // the side of a block of DeepSeek's FP8

// A factor for all experts, or one for each.
struct ExpertScale : Scale {
  i64 stride;

  INLINE float of(int expert) const { return on_device ? on_device[expert * stride] : on_host; }
};

struct Params {
  TensorMap x_map, w_map, w_scale_map, out_map;
  const u8* x;
  void* out;
  const int *sizes, *route_map;  // with no `sizes`, `host_sizes` has them
  const float *x_scales, *w_scales;
  float* out_scales;
  ExpertScale scale, gate_scale, x_global, w_global;

  i64 x_stride;  // in bytes
  i64 out_row_stride, out_feature_stride;
  i64 x_scales_stride, out_scales_stride;  // from one block of 128 channels to the next
  int experts, cumulative, token_tile;
  int rows, x_rows;
  int features, k;          // of the output, and of the input
  int up_row, gate_row;     // where each half of a gated W starts
  int w_scale_rows;         // of one expert
  int stores_by_tma;
  int host_sizes[max_experts];

  INLINE int count_of(int expert) const {
    const auto size = [&](int e) { return clamp(sizes ? sizes[e] : host_sizes[e], 0, rows); };
    return max(size(expert) - (cumulative && expert ? size(expert - 1) : 0), 0);
  }
};

}  // namespace jc::gemm
