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
  INLINE ScaleCopier(const Params& params, const WorkTile& work, int first_step) {
    if constexpr (C::Format::block_scales)
#pragma unroll
      for (int i = 0; i < own_count; ++i) {
        next[i] = nullptr;
        if (const u32 part = index(i) - C::tokens; part < C::parts) {
          next[i] = C::Format::template block_scales_of<C>(params, work, part);
          strides[i] = 1;
        } else if (index(i) < C::tokens) {
          const int row = source_row_of<C>(params, work, index(i));
          if (row >= 0) next[i] = params.x_scales + row;
          strides[i] = params.x_scales_stride;
        }
        if (!next[i]) strides[i] = 0;
        next[i] += first_step * strides[i];
      }
  }

  INLINE void copy_next(float (&scales)[C::tokens + 2]) {
#pragma unroll
    for (int i = 0; i < own_count; ++i) {
      if (index(i) < count) copy_float_async(scales[index(i)], next[i]);
      next[i] += strides[i];
    }
  }

 private:
  static INLINE u32 index(int i) { return i * scale_copiers + producer_thread() - warp_size; }

  const float* next[own_count];  // null for a zero
  i64 strides[own_count];
};

}  // namespace jc::gemm
