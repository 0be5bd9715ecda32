// Weights in the tokens' own type, with no scales: 16-bit floats or e4m3.
//
// Every format has these members. The others derive from this one, and replace what differs.
#pragma once

#include "../gemm/mainloop.cuh"

namespace jc::gemm {

template <class Input>
struct PlainFormat {
  static constexpr int tile_k = 128 / sizeof(Input);  // the channels in 128 bytes of W
  static constexpr bool widens_weights = false;       // in registers, on their way to wgmma
  static constexpr bool block_scales = false;         // if so, the format has `copy_scales`
  static constexpr int row_scale_bytes = 0;           // that TMA copies with each row of a W tile

  template <class C, class Task>
  static INLINE void multiply(Mainloop<C>& loop, Accumulators<C>& acc, Task overlapped) {
    if constexpr (sizeof(Input) == 1) loop.multiply_e4m3(acc);
    else loop.multiply_16_bits(acc, overlapped);
  }

  template <class C>
  static INLINE StageScales<C> stage_scales(const Shared<C>&, int) {
    StageScales<C> ones;
#pragma unroll
    for (float& scale : ones.x) scale = 1;
    ones.w[0] = ones.w[1] = 1;
    return ones;
  }

  // What the epilogue multiplies an expert's accumulators by.
  static INLINE float result_scale(const Params&, int) { return 1; }
};

}  // namespace jc::gemm
