// MXFP4: e2m1 values, times 2^(s - 127) with a byte s for each 32 channels.
//
// The weights are widened to 2^-64 of their values, which is exact for scales from 2^-61 to 2^65.
// Under that range they fade to zero, and above it they give infinity or NaN.
#pragma once

#include "group_table.cuh"
#include "widened.cuh"

struct Mxfp4;

namespace jc::gemm {

template <class T>
struct Mxfp4Format : WidenedFormat<T, Mxfp4Format<T>> {
  static_assert(same_type<T, bf16>, "float16 lacks the range of MXFP4's scales");
  static constexpr int group_shift = 1, groups = 8;  // of a stage

  using WScales = GroupTable<u8>;
  using Stored = uint2;

  static INLINE int w_scale_bytes(const Params&) { return WScales::bytes(groups); }

  template <class C>
  static INLINE void copy_w_scales(const Params& params, WScales& scales, Barrier& full,
                                   const WorkTile& work, int step) {
    scales.copy<C>(params, params.w_scale_map, full, work, groups * step);
  }

  template <class C>
  struct Reader : WScales::Reader<C> {
    INLINE explicit Reader(const Params& params) : WScales::Reader<C>(params, group_shift) {}
  };

  struct Factors {
    u32 scales;

    // Adds 126 - 64 to both exponents, up to infinity's.
    INLINE explicit Factors(Stored stored) {
      const u32 exponents = stored.x + (stored.y << 16) + 0x003e003e;
      asm("min.u16x2 %0, %1, %2;" : "=r"(scales) : "r"(exponents), "r"(0x00ff00ff));
      scales <<= 7;
    }

    INLINE u32 pair(u32 word, int p, int row) const {
      return multiply_pairs<T>(tiny_e2m1_pair<T>(word, p), repeat_half(scales, row));
    }
  };

  static INLINE float result_scale(const Params&, int, int) { return 0x1p64f; }
};

}  // namespace jc::gemm
