// The activations. Which one is an argument of the launch, so that they share their variants.
#pragma once

#include "tile.cuh"

namespace jc::gemm {

// x * sigmoid(slope * x)
INLINE float swish(float x, float slope) {
  return __fdividef(x, 1 + fast_exp2(-log2_e * slope * x));
}

// Leaves the result in the parts that are stored. The comparisons are written to keep a NaN.
template <class C>
INLINE void activate(int activation, Accumulators<C>& acc) {
  const auto gate = [&](auto function) {
#pragma unroll
    for (int i = 0; i < C::part_acc; ++i) acc[0][i] = function(acc[0][i], acc[C::parts - 1][i]);
  };
  if constexpr (!C::gated) {
    if (C::routed && activation == relu2)
#pragma unroll
      for (float& y : flat<C>(acc)) y = y < 0 ? 0 : y * y;
  } else if (activation == silu) {
    gate([](float u, float g) { return u * swish(g, 1); });
  } else if (activation == gelu_tanh) {
    constexpr float slope = 1.5957691216f;  // 2 * sqrt(2 / pi), as 1 + tanh(z) = 2 * sigmoid(2z)
    gate([](float u, float g) { return u * swish(g, slope + slope * 0.044715f * g * g); });
  } else {
    gate([](float u, float g) {
      return ((u > 7 ? 7 : u < -7 ? -7 : u) + 1) * swish(g > 7 ? 7 : g, 1.702f);
    });
  }
}

}  // namespace jc::gemm
