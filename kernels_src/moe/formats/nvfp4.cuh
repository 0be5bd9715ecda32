// NVFP4: e2m1 values, with an e4m3 scale for each 16 channels. A value times its scale has at most
// 6 significant bits, so float16 and bfloat16 both hold it exactly.
#pragma once

#include "widened.cuh"

namespace jc::gemm {

template <class T>
struct Nvfp4Format : WidenedFormat<T, Nvfp4Format<T>> {
  // A scale takes back as much of a code's tiny exponent as it has room for, and this is left.
  static constexpr float remainder = same_type<T, f16> ? 0x1p7f : 0x1p8f;

  static INLINE u32 times(u32 pair, float x) { return multiply_pairs<T>(pair, pack<T>(x, x)); }

  struct alignas(128) WScales {
    u8 of[2][part_rows][16];
  };

  static INLINE int w_scale_bytes(const Params&) { return sizeof(WScales); }

  template <class C>
  static INLINE void copy_w_scales(const Params& params, WScales& scales, Barrier& full,
                                   const WorkTile& work, int step) {
#pragma unroll
    for (int part = 0; part < 2; ++part)
      params.w_scale_map.load(shared_address(scales.of[part]), full, evict_normal(), 16 * step,
                              first_feature_of<C>(work, part), half_of<C>(params, part),
                              work.expert);
  }

  using Stored = uint2;  // two e4m3 scales, which are not negative

  template <class C>
  struct Reader {
    INLINE explicit Reader(const Params&) {}

    INLINE Stored read(const WScales& scales, int part, int channel) const {
      const int block = channel / 16 + lane_id() % 4;
      return {scales.of[part][own_row()][block], scales.of[part][own_row() + 8][block]};
    }
  };

  struct Factors {
    u32 scales;

    INLINE explicit Factors(Stored stored) {
      const u32 pair = widen<e4m3, false>(stored.x | stored.y << 8).x;
      if constexpr (same_type<T, f16>) scales = times(pair, 0x1p7f);
      // An f16's bits, 3 lower, are its bf16 times 2^-112.
      else scales = times(times(pair >> 3 & 0x0fff0fff, 0x1p115f), 0x1p115f);
    }

    INLINE u32 pair(u32 word, int p, int row) const {
      return multiply_pairs<T>(tiny_e2m1_pair<T>(word, p), repeat_half(scales, row));
    }
  };

  static INLINE float result_scale(const Params& params, int expert, int half) {
    return remainder / params.x_global.of(expert) / params.w_global[half].of(expert);
  }
};

}  // namespace jc::gemm
