// INT4: (code - zero point) * scale, with a 16-bit scale for each 32 to 128 channels. The difference
// is exact and the product is rounded once, as a dequantiser's is.
#pragma once

#include "group_table.cuh"
#include "widened.cuh"

struct Int4;
struct ZeroPoints;

namespace jc::gemm {

template <class T, bool HasZeroPoints>
struct Int4Format : WidenedFormat<T, Int4Format<T, HasZeroPoints>> {
  using Scales = GroupTable<u16>;
  using Zeros = GroupTable<u8>;

  struct WScales {
    Scales scales;
    typename Choose<HasZeroPoints, Zeros, u8>::type zeros;
  };

  struct Stored {
    uint2 scales, zeros{8, 8};
  };

  static INLINE int groups(const Params& params) { return 16 >> params.group_shift; }  // of a stage

  static INLINE int w_scale_bytes(const Params& params) {
    return Scales::bytes(groups(params)) + HasZeroPoints * Zeros::bytes(groups(params));
  }

  template <class C>
  static INLINE void copy_w_scales(const Params& params, WScales& stage, Barrier& full,
                                   const WorkTile& work, int step) {
    const int group = groups(params) * step;
    stage.scales.template copy<C>(params, params.w_scale_map, full, work, group);
    if constexpr (HasZeroPoints)
      stage.zeros.template copy<C>(params, params.w_zero_map, full, work, group);
  }

  template <class C>
  struct Reader {
    Scales::Reader<C> scales;
    Zeros::Reader<C> zeros;

    INLINE explicit Reader(const Params& params)
        : scales(params, params.group_shift), zeros(params, params.group_shift) {}

    INLINE Stored read(const WScales& stage, int part, int channel) const {
      Stored stored{scales.read(stage.scales, part, channel)};
      if constexpr (HasZeroPoints) stored.zeros = zeros.read(stage.zeros, part, channel);
      return stored;
    }
  };

  // With a code in its lowest bits, this pair of 1024s or of 128s is that much larger.
  static constexpr u32 base = same_type<T, f16> ? 0x64006400 : 0x43004300;

  struct Factors {
    const Stored stored;

    INLINE explicit Factors(Stored stored) : stored(stored) {}

    INLINE u32 pair(u32 word, int p, int row) const {
      u32 codes;  // (word >> 4p) & 0x000f000f | base, which the compiler would do in two steps
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(codes) : "r"(word >> 4 * p), "r"(base));
      const u32 zero = (row ? stored.zeros.y : stored.zeros.x) | base;
      return multiply_pairs<T>(subtract_pairs<T>(codes, repeat_half(zero, 0)),
                               repeat_half(row ? stored.scales.y : stored.scales.x, 0));
    }
  };
};

}  // namespace jc::gemm
