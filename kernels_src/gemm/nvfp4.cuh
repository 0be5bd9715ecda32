// NVFP4 in 16-bit floats. A value times its block's scale has at most 6 bits, so both hold it.
#pragma once

#include "../common/numeric.cuh"

namespace jc::gemm {

template <class T>
struct Nvfp4Widener {
  static constexpr bool half = same_type<T, f16>;

  // A code's bits, put where T has its lowest exponents, are its value times 2^-14 or 2^-126. The
  // scale takes back as much of that as it has room for, and this is left to multiply by.
  static constexpr float remainder = half ? 0x1p7f : 0x1p8f;

  // Four e4m3 scales, each in both halves of a pair.
  static INLINE uint4 scales(u32 four) {
    const auto twice = [](float scale) {
      const float lifted = scale * (half ? 0x1p7f : 0x1p118f);
      return pack<T>(lifted, lifted);
    };
    const uint2 wide = widen<e4m3, false>(four);
    const float2 low = unpack<f16>(wide.x), high = unpack<f16>(wide.y);
    return {twice(low.x), twice(low.y), twice(high.x), twice(high.y)};
  }

  // The two values in one of a word's bytes. A product puts a copy of that byte in each half.
  static INLINE u32 values(u32 word, int byte, u32 scale) {
    constexpr int lowest = half ? 9 : 6;
    const u32 codes = __byte_perm(word, 0, 0x4440 + byte);
    const u32 magnitudes = codes * (0x1001 << lowest) & 0x70007 << lowest;
    const u32 signs = codes * (0x1001 << 12) & 0x80008000;
    return multiply_pairs<T>(magnitudes, signs ^ scale);
  }
};

}  // namespace jc::gemm
