// Copies each stage's block scales into shared memory.
//
// The consumers' arithmetic leaves a producer warp only some 100 instructions a stage. So the warp
// that drives TMA takes no part, and the others find their addresses once for each tile.
#pragma once

#include "tile.cuh"

namespace jc::gemm {

constexpr int scale_copiers = warpgroup_threads - warp_size;

template <class C>
class ScaleCopier {
  static constexpr int count = C::tokens + C::parts, own_count = ceil_div(count, scale_copiers);

 public:
  INLINE ScaleCopier(const Params& params, const WorkTile& work, int first_step) : params(params) {
    if constexpr (C::Format::block_scales)
#pragma unroll
      for (int i = 0; i < own_count; ++i) {
        if (is_token(i)) {
          const int row = source_row_of<C>(params, work, index(i));
          next[i] = row < 0 ? nullptr : params.x_scales + row;
        } else {
          next[i] = C::Format::template block_scales_of<C>(params, work, index(i) - C::tokens);
        }
        advance(i, first_step);
      }
  }

  INLINE void copy_next(float (&scales)[C::tokens + 2]) {
#pragma unroll
    for (int i = 0; i < own_count; ++i) {
      if (index(i) < count) copy_float_async(scales[index(i)], next[i]);
      advance(i, 1);
    }
  }

 private:
  // The first warp has no scales, and its indices are only kept in range.
  static INLINE int index(int i) {
    return i * scale_copiers + max(producer_thread() - warp_size, 0);
  }

  static INLINE bool is_token(int i) {
    return (i + 1) * scale_copiers <= C::tokens || index(i) < C::tokens;
  }

  INLINE void advance(int i, int steps) {
    if (next[i]) next[i] += steps * (is_token(i) ? params.x_scales_stride : 1);
  }

  const Params& params;
  const float* next[own_count];  // null for a zero
};

}  // namespace jc::gemm
