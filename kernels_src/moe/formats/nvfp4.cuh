// NVFP4 weights, widened to 16-bit floats in registers. A value times its block's scale has at most
// 6 significant bits, so float16 and bfloat16 both hold it exactly.
//
// Of each 64 channels, lane t of a row widens the whole block t, which takes the fewest
// instructions. Its pair r then has the channels 16t + 8(r / 4) + r % 4, and 4 later. wgmma takes
// them for the channels 8r + 2t and the next, so arrange.cu puts the tokens' channels there.
#pragma once

#include "plain.cuh"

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

template <class Input>
struct Nvfp4Format : PlainFormat<Input> {
  using Widener = Nvfp4Widener<Input>;
  static constexpr int tile_k = 256;
  static constexpr bool widens_weights = true;
  static constexpr int row_scale_bytes = tile_k / 16;

  // A piece is 64 channels of a part. While the tensor cores have one, the next is widened and the
  // one after it is read.
  template <class C, class Task>
  static INLINE void multiply(Mainloop<C>& loop, Accumulators<C>& acc, Task) {
#pragma unroll 1
    for (int step = 0; step < loop.steps; ++step, loop.at.advance()) {
      loop.wait_for_stage();
      const Descriptor x(loop.shared.x[loop.at.stage]);
      Piece next = read_piece(loop, 0);
#pragma unroll
      for (int i = 0; i < 4 * C::parts; ++i) {
        const Piece piece = next;
        if (i + 1 < 4 * C::parts) next = read_piece(loop, i + 1);
        Fragment16x16 w[4];
        piece.widen(w);
        wgmma_fence();
#pragma unroll
        for (int s = 0; s < 4; ++s) wgmma<Input>(acc[i % 2], w[s], x.columns(i / 2 * 4 + s), true);
        wgmma_commit();
        wgmma_wait<1>();
      }
      wgmma_wait<0>(loop.flat(acc));
      loop.shared.release(loop.at);
    }
  }

  static INLINE float result_scale(const Params& params, int expert) {
    return Widener::remainder / params.x_global.of(expert) / params.w_global.of(expert);
  }

 private:
  struct Piece {
    uint2 codes[2];  // a block of each of the thread's two rows
    u32 scales[2];

    INLINE void widen(Fragment16x16 (&w)[4]) const {
      const u32 both = Widener::scales(scales[0], scales[1]);
#pragma unroll
      for (int s = 0; s < 4; ++s) {
        const auto two = [&](int r, int late) {
          return Widener::values(s < 2 ? codes[r].x : codes[r].y, s % 2 * 2 + late, both, r);
        };
        w[s] = {two(0, 0), two(1, 0), two(0, 1), two(1, 1)};
      }
    }
  };

  template <class C>
  static INLINE Piece read_piece(const Mainloop<C>& loop, int number) {
    Piece piece;
    const int block = number / 2 * 4 + lane_id() % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = number % 2 * part_rows + own_row() + 8 * r;
      piece.codes[r] = loop.shared.w[loop.at.stage].template at<uint2>(row, 8 * block);
      piece.scales[r] = loop.shared.row_scales[loop.at.stage][row][block];
    }
    return piece;
  }
};

}  // namespace jc::gemm
