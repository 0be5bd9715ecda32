// Brings tokens into the order of channels that 4-bit weights are widened in: see widened.cuh.
// NVFP4 tokens are widened on the way, exactly. Their global scale is left for the GEMM.
#pragma once

#include "nvfp4.cuh"

namespace jc::gemm {

struct ArrangeParams {
  const u8 *x, *scales;
  uint4* out;                   // dense, with its rows padded by zeros to 64 channels
  i64 x_stride, scales_stride;  // in bytes
  int rows, k;
};

// Of 8 channels, the pairs p and p + 4.
template <class T, bool FromNvfp4>
INLINE uint4 read_pairs(const ArrangeParams& params, int row, int channel) {
  if (channel >= params.k) return {};
  const u8* x = params.x + row * params.x_stride;
  if constexpr (FromNvfp4) {
    using Format = Nvfp4Format<T>;
    const u32 word = *reinterpret_cast<const u32*>(x + channel / 2);
    const u8 scale = params.scales[row * params.scales_stride + channel / 16];
    const typename Format::Factors factors({scale, 0});
    const auto pair = [&](int p) {
      return Format::times(factors.pair(word, p, 0), Format::remainder);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  } else {
    const auto [a, b, c, d] = *reinterpret_cast<const uint4*>(x + 2 * channel);
    return {__byte_perm(a, c, 0x5410), __byte_perm(a, c, 0x7632),
            __byte_perm(b, d, 0x5410), __byte_perm(b, d, 0x7632)};
  }
}

// Thread `index` writes 32 channels, from the same half of four blocks.
template <class T, bool FromNvfp4>
INLINE void arrange_channels(const ArrangeParams& params, i64 index) {
  const int per_row = 2 * ceil_div(params.k, 64), row = index / per_row, own = index % per_row;
  if (row >= params.rows) return;

  const auto of_block = [&](int t) {
    return read_pairs<T, FromNvfp4>(params, row, own / 2 * 64 + 16 * t + own % 2 * 8);
  };
  const uint4 a = of_block(0), b = of_block(1), c = of_block(2), d = of_block(3);
  uint4* out = params.out + 4 * index;
  out[0] = {a.x, b.x, c.x, d.x};
  out[1] = {a.y, b.y, c.y, d.y};
  out[2] = {a.z, b.z, c.z, d.z};
  out[3] = {a.w, b.w, c.w, d.w};
}

}  // namespace jc::gemm
