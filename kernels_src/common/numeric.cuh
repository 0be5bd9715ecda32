// Conversions between floats and the pairs of narrow values that a register holds.
#pragma once

#include "base.cuh"

// The headers that define these come with the parameters that use them.
struct __half;
struct __nv_bfloat16;

namespace jc {

using f16 = __half;
using bf16 = __nv_bfloat16;

constexpr float log2_e = 1.4426950408889634f;
constexpr float lowest_float = -3.402823466e38f;

INLINE float minus_infinity() { return __uint_as_float(0xff800000); }

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class T>
INLINE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (same_type<T, f16>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float2 unpack_bf16(u32 pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Four e4m3 values as two f16 pairs, exactly.
INLINE uint2 widen_e4m3(u32 four) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
  return pairs;
}

// A factor that the caller gave as a number or as a tensor.
struct Scale {
  const float* on_device;
  float on_host;

  INLINE float get() const { return on_device ? *on_device : on_host; }
};

}  // namespace jc
