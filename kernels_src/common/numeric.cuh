// Conversions between floats and the pairs of narrow values that a register holds.
#pragma once

#include "base.cuh"

// The headers that define these come with the parameters that use them.
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;

namespace jc {

using f16 = __half;
using bf16 = __nv_bfloat16;
using e4m3 = __nv_fp8_e4m3;
using i8 = signed char;

constexpr float log2_e = 1.4426950408889634f;
constexpr float ln_2 = 0.6931471805599453f;
constexpr float lowest_float = -3.402823466e38f;

INLINE float minus_infinity() { return __uint_as_float(0xff800000); }

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2e-7 everywhere. The tanh instruction keeps only 11 bits.
INLINE float fast_tanh(float x) { return 1 - __fdividef(2, fast_exp2(2 * log2_e * x) + 1); }

// Two values of T, the first in the low bits.
template <class T>
using Pair =
    typename Choose<sizeof(T) == 1, u16, typename Choose<sizeof(T) == 2, u32, float2>::type>::type;

// What holds one value of T.
template <class T>
using Bits =
    typename Choose<sizeof(T) == 1, u8, typename Choose<sizeof(T) == 2, u16, T>::type>::type;

// Rounds to the nearest, ties to even. The 8-bit types saturate.
template <class T>
INLINE Pair<T> pack(float low, float high) {
  Pair<T> pair;
  if constexpr (same_type<T, float>) {
    pair = {low, high};
  } else if constexpr (same_type<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (same_type<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (same_type<T, i8>) {
    const auto byte = [](float x) { return clamp(__float2int_rn(x), -128, 127) & 0xff; };
    pair = byte(low) | byte(high) << 8;
  } else if constexpr (has_e4m3_instructions) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    pair = T(low).__x | T(high).__x << 8;
  }
  return pair;
}

template <class T>
INLINE Bits<T> bits_of(float value) {
  if constexpr (same_type<T, float>) return value; else return pack<T>(value, 0);
}

template <class T>
INLINE u32 multiply_pairs(u32 a, u32 b) {
  if constexpr (same_type<T, f16>) asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <class T>
INLINE u32 subtract_pairs(u32 a, u32 b) {
  if constexpr (same_type<T, f16>) asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("sub.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// A pair's first or second value in both halves. It folds into the instruction that uses it.
INLINE u32 repeat_half(u32 pair, int which) {
  u32 twice;
  asm("mov.b32 %0, {%1, %1};" : "=r"(twice) : "h"(u16(pair >> 16 * which)));
  return twice;
}

template <class T>
INLINE float2 unpack(u32 pair) {
  float2 both{__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  if constexpr (same_type<T, f16>)
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(both.x), "=f"(both.y)
        : "r"(pair));
  return both;
}

template <class T>
struct alignas(4 * sizeof(T)) Four {
  Pair<T> low, high;
};

template <class T>
INLINE void store_four(T* destination, float4 values) {
  *reinterpret_cast<Four<T>*>(destination) = {pack<T>(values.x, values.y),
                                              pack<T>(values.z, values.w)};
}

// Eight neighbouring channels, which are one 16-byte load of a 16-bit type.
struct Eight {
  float at[8];

  INLINE float largest_magnitude() const {
    float largest = 0;
#pragma unroll
    for (const float value : at) largest = fmaxf(largest, fabsf(value));
    return largest;
  }

  INLINE Eight over(float divisor) const {
    Eight quotients = *this;
#pragma unroll
    for (float& value : quotients.at) value /= divisor;
    return quotients;
  }
};

template <class T>
INLINE Eight unpack_eight(uint4 pairs) {
  const float2 a = unpack<T>(pairs.x), b = unpack<T>(pairs.y);
  const float2 c = unpack<T>(pairs.z), d = unpack<T>(pairs.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

template <class T>
INLINE void store_eight(T* destination, Eight values) {
  struct alignas(8 * sizeof(T)) Pairs {
    Pair<T> at[4];
  } pairs;
#pragma unroll
  for (int p = 0; p < 4; ++p) pairs.at[p] = pack<T>(values.at[2 * p], values.at[2 * p + 1]);
  *reinterpret_cast<Pairs*>(destination) = pairs;
}

// Four 8-bit values as two f16 pairs, exactly: bytes 0 and 1, then 2 and 3. With `Crossed`, bytes
// 0 and 2, then 1 and 3.
template <class T, bool Crossed>
INLINE uint2 widen(u32 four) {
  // Each of two bytes goes to the low half of an f16, whose high half is `high`.
  const auto spread = [](u32 bytes, u32 high, int pair) {
    return __byte_perm(bytes, high, Crossed ? 0x4240 + 0x101 * pair : 0x4140 + 0x202 * pair);
  };
  uint2 pairs;
  if constexpr (same_type<T, i8>) {
    const auto convert = [&](int pair) {
      u32 x = spread(four ^ 0x80808080, 0x64, pair);  // the f16 1024 + 128 + x
      asm("sub.f16x2 %0, %0, %1;" : "+r"(x) : "r"(0x64806480));
      return x;
    };
    pairs = {convert(0), convert(1)};
  } else if constexpr (has_e4m3_instructions) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(Crossed ? __byte_perm(four, 0, 0x3120) : four));
  } else {
    const auto convert = [&](int pair) {
      u32 x = spread(four, 0, pair);
      x = (x + (x & 0x00800080)) << 7;  // the sign moves up once more: the f16 x / 256
      return multiply_pairs<f16>(x, 0x5c005c00);
    };
    pairs = {convert(0), convert(1)};
  }
  return pairs;
}

// The maximum over a block, all of whose threads call this once. It compares integers, since
// floats that are not negative are ordered as their bits are.
template <int Threads>
INLINE float block_largest_magnitude(float magnitude) {
  __shared__ int of_warp[Threads / warp_size];
  int largest = __reduce_max_sync(whole_warp, __float_as_int(magnitude));
  if (lane_id() == 0) of_warp[threadIdx.x / warp_size] = largest;
  __syncthreads();
#pragma unroll
  for (const int other : of_warp) largest = max(largest, other);
  return __int_as_float(largest);
}

// The scale that fits values up to `magnitude` into an 8-bit type. It is never zero.
template <class T>
INLINE float scale_for(float magnitude) {
  return fmaxf(magnitude / (same_type<T, i8> ? 127 : 448), 1e-30f);
}

// A factor that the caller gave as a number or as a tensor.
struct Scale {
  const float* on_device;
  float on_host;

  INLINE float at(int index) const { return on_device ? on_device[index] : on_host; }
  INLINE float get() const { return at(0); }
};

}  // namespace jc
