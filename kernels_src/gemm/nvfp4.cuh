// NVFP4 in 16-bit floats. A value times its block's scale has at most 6 bits, so both hold it.
//
// Of each 64 channels, lane t of a row widens the whole block t, which takes the fewest
// instructions. Its pair r then has the channels 16t + 8(r / 4) + r % 4, and 4 later. wgmma takes
// them for the channels 8r + 2t and the next, so arrange.cu puts the tokens' channels there.
#pragma once

#include "../common/numeric.cuh"

namespace jc::gemm {

template <class T>
struct Nvfp4Widener {
  static constexpr bool half = same_type<T, f16>;

  // A code's bits, put where T has its lowest exponents, are its value times 2^-14 or 2^-126. The
  // scale takes back as much of that as it has room for, and this is left to multiply by.
  static constexpr float remainder = half ? 0x1p7f : 0x1p8f;

  static INLINE u32 times(u32 pair, float x) { return multiply_pairs<T>(pair, pack<T>(x, x)); }

  // Two e4m3 scales, which are not negative.
  static INLINE u32 scales(u32 first, u32 second) {
    const u32 pair = widen<e4m3, false>(first | second << 8).x;
    if constexpr (half) return times(pair, 0x1p7f);
    // An f16's bits, 3 lower, are its bf16 times 2^-112.
    else return times(times(pair >> 3 & 0x0fff0fff, 0x1p115f), 0x1p115f);
  }

  // A word's values p and p + 4, times one of two scales.
  static INLINE u32 values(u32 word, int p, u32 scales, int which) {
    const u32 codes = word >> p / 2 * 8, low = p % 2 * 4;
    const u32 bits = half ? codes << 9 - low & 0x0e000e00 | codes << 12 - low & 0x80008000
                          : (codes & 0x000f000f << low) * (0x1040 >> low) & 0x81c081c0;
    const u16 scale = scales >> 16 * which;
    u32 twice;  // written so, it folds into the multiplication
    asm("mov.b32 %0, {%1, %1};" : "=r"(twice) : "h"(scale));
    return multiply_pairs<T>(bits, twice);
  }
};

}  // namespace jc::gemm
