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
  static constexpr bool block_scales = false;         // if so, the format has `block_scales_of`
  static constexpr bool row_scales = false;           // if so, its `row_scale` is not 1

  // The scales that TMA copies with a tile of W, and their bytes.
  struct WScales {};
  static INLINE int w_scale_bytes(const Params&) { return 0; }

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

  // What the epilogue multiplies the accumulators by: for a half of an expert's W, and for a row.
  static INLINE float result_scale(const Params&, int expert, int half) { return 1; }
  static INLINE float row_scale(const Params&, int expert, int row) { return 1; }
};

}  // namespace jc::gemm
