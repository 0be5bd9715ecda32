// Names and small helpers that every kernel uses.
#pragma once

#define INLINE __device__ __forceinline__

// Define it lower to run an older GPU's code on a newer one.
#ifndef JC_ARCH
#define JC_ARCH __CUDA_ARCH__
#endif

namespace jc {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr bool has_e4m3_instructions = JC_ARCH >= 890;
constexpr bool has_tma = JC_ARCH >= 900;

// What a block may have on every GPU that runs this target's cubins.
constexpr int block_shared_bytes = (JC_ARCH == 900 || JC_ARCH / 100 == 10 ? 227 : 99) * 1024;

constexpr int warp_size = 32;
constexpr u32 whole_warp = 0xffffffff;

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

template <bool Condition, class Then, class Else> struct Choose { using type = Then; };
template <class Then, class Else> struct Choose<false, Then, Else> { using type = Else; };
struct Nothing {};  // for a member that only some variants have

INLINE constexpr int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

INLINE constexpr int clamp(int x, int low, int high) {
  return x < low ? low : x > high ? high : x;
}

// Divides numbers under 2^31 by a multiplication and a shift, which the host has worked out.
struct Divisor {
  u32 value, multiplier, shift;

  INLINE u32 quotient(u32 x) const { return __umulhi(x, multiplier) + x >> shift; }
};

INLINE int lane_id() { return threadIdx.x % warp_size; }

// Tells the compiler that all lanes have this value, so that it and what it steers can stay in
// the warp's uniform registers. The whole warp must call these two.
template <class T>
INLINE T uniform(T value) { return __shfl_sync(whole_warp, value, 0); }
INLINE int warp_id() { return uniform(threadIdx.x / warp_size); }

// Hides where a value comes from. The compiler then neither takes its sum apart nor hoists what
// follows from it out of a loop, where it would take registers all the time.
template <class T>
INLINE T opaque(T value) {
  if constexpr (sizeof(T) == 8) asm volatile("" : "+l"(value));
  else asm volatile("" : "+r"(value));
  return value;
}

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Butterfly reductions over the lanes whose ids differ only in the bits from `First` to below
// `Stop`: <1, 4> reduces a quad, and <4, 32> the lanes that have the same place in each quad.
template <int First, int Stop, class T>
INLINE T max_of_lanes(T x) {
#pragma unroll
  for (int bit = First; bit < Stop; bit *= 2) x = max(x, __shfl_xor_sync(whole_warp, x, bit));
  return x;
}

template <int First, int Stop, class T>
INLINE T sum_of_lanes(T x) {
#pragma unroll
  for (int bit = First; bit < Stop; bit *= 2) x += __shfl_xor_sync(whole_warp, x, bit);
  return x;
}

INLINE int warp_inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const int before = __shfl_up_sync(whole_warp, value, distance);
    if (lane_id() >= distance) value += before;
  }
  return value;
}

}  // namespace jc
