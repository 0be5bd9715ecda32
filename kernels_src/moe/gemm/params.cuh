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

// The values of Params::activation. All but the first two need a gate.
enum Activation { identity, relu2, silu, gelu_tanh, gpt_oss };

// Each expert's rows are cut into row tiles, and those are grouped in bands of this many rows.
constexpr int band_rows = 2048;

struct alignas(16) Band {
  int expert, first_row, stop_row;
  int first_tile;  // the row tiles of all earlier bands
};

// Of the bands that all of an expert's rows make, the one with this row tile of `height` rows.
INLINE Band band_within(const Band& expert, int row_tile, int height) {
  const int rows_before = (row_tile - expert.first_tile) * height & -band_rows;
  const int first_row = expert.first_row + rows_before;
  return {expert.expert, first_row, min(expert.stop_row, first_row + band_rows),
          expert.first_tile + (rows_before >> __ffs(height) - 1)};
}

struct Params {
  // W's map is [experts, halves, features, bytes]. A W that is not gated has one half.
  TensorMap x_map, w_map, w_scale_map, w_zero_map, out_map;
  const u8* x;
  void* out;
  const int *sizes, *route_map;  // with no `sizes`, `host_sizes` has them
  // A layer's sort lists each row tile's band, in place of the sizes. If so, a GEMM may also count
  // the warps that have stored their part of each row tile, for the next one to await.
  const Band* bands;
  const int* row_tiles;
  u32 *stored_warps, *awaited_warps;
  const float *x_scales, *w_scales;
  float* out_scales;
  const float* row_weights;  // may be null: a factor for each row, which comes before the bias
  const u16* bias;           // may be null: [experts, w_rows]
  float4* partial_sums;      // of tiles that are split along K
  u32* counters;             // the scheduler's, and then one for each split tile
  ExpertScale scale, gate_scale, x_global;
  ExpertScale w_global[2];  // of each half

  i64 x_stride;  // in bytes
  i64 out_row_stride, out_feature_stride;
  i64 x_scales_stride, out_scales_stride;  // from one block of 128 channels to the next
  i64 w_scales_expert_stride, w_scales_row_stride;
  Divisor token_tile, tiles_across;
  int experts, cumulative;
  int rows, x_rows;
  int features, k;  // of the output, and of the input
  int w_rows;       // of one expert
  int gate_half;
  int half_step, feature_step;  // in rows of W
  int group_shift;              // 16 << group_shift channels of a 4-bit W share a scale
  int activation, bias_is_f16;
  int max_splits;
  int stores_by_tma;
  int owns_padding;      // the rows up to an expert's next token tile may be overwritten
  int arranges_output;   // for a GEMM of 4-bit weights to read: see formats/widened.cuh
  int max_row_tiles;     // that the lists have room for
  int warps_of_row_tile;  // to await
  int host_sizes[max_experts];

  INLINE int count_of(int expert) const {
    const auto size = [&](int e) { return clamp(sizes ? sizes[e] : host_sizes[e], 0, rows); };
    return max(size(expert) - (cumulative && expert ? size(expert - 1) : 0), 0);
  }
};

}  // namespace jc::gemm
