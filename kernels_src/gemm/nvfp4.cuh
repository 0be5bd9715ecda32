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

  // Four e4m3 scales, which are not negative, as two pairs.
  static INLINE uint2 scales(u32 four) {
    const auto times = [](u32 pair, float x) { return multiply_pairs<T>(pair, pack<T>(x, x)); };
    const auto lifted = [&](u32 pair) {  // an f16's bits, 3 lower, are its bf16 times 2^-112
      return half ? times(pair, 0x1p7f) : times(times(pair >> 3, 0x1p115f), 0x1p115f);
    };
    const uint2 wide = widen<e4m3, false>(four);
    return {lifted(wide.x), lifted(wide.y)};
  }

  // The two values in one of a word's bytes, times one of four scales.
  static INLINE u32 values(u32 word, int byte, uint2 scales, int scale) {
    constexpr int lowest = half ? 9 : 6;
    const u32 codes = __byte_perm(word, 0, 0x4440 + byte);  // a product copies it to both halves
    const u32 magnitudes = codes * (0x1001 << lowest) & 0x70007 << lowest;
    const u32 signs = codes * (0x1001 << 12) & 0x80008000;
    const u16 factor = (scale < 2 ? scales.x : scales.y) >> scale % 2 * 16;
    u32 twice;  // written so, it folds into the multiplication
    asm("mov.b32 %0, {%1, %1};" : "=r"(twice) : "h"(factor));
    return multiply_pairs<T>(magnitudes | signs, twice);
  }
};

}  // namespace jc::gemm
