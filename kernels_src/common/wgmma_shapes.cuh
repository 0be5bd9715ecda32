// The wgmma instruction for each N. Inline PTX names its registers one by one, hence the macros.
#pragma once

#include "numeric.cuh"

// The accumulators after the first, of which a thread has N / 2.
#define UP_TO_16(F) F(1) F(2) F(3) F(4) F(5) F(6) F(7)
#define UP_TO_32(F) UP_TO_16(F) F(8) F(9) F(10) F(11) F(12) F(13) F(14) F(15)
#define UP_TO_48(F) UP_TO_32(F) F(16) F(17) F(18) F(19) F(20) F(21) F(22) F(23)
#define UP_TO_64(F) UP_TO_48(F) F(24) F(25) F(26) F(27) F(28) F(29) F(30) F(31)
#define UP_TO_80(F) UP_TO_64(F) F(32) F(33) F(34) F(35) F(36) F(37) F(38) F(39)
#define UP_TO_96(F) UP_TO_80(F) F(40) F(41) F(42) F(43) F(44) F(45) F(46) F(47)
#define UP_TO_112(F) UP_TO_96(F) F(48) F(49) F(50) F(51) F(52) F(53) F(54) F(55)
#define UP_TO_128(F) UP_TO_112(F) F(56) F(57) F(58) F(59) F(60) F(61) F(62) F(63)
#define UP_TO_144(F) UP_TO_128(F) F(64) F(65) F(66) F(67) F(68) F(69) F(70) F(71)
#define UP_TO_160(F) UP_TO_144(F) F(72) F(73) F(74) F(75) F(76) F(77) F(78) F(79)
#define UP_TO_176(F) UP_TO_160(F) F(80) F(81) F(82) F(83) F(84) F(85) F(86) F(87)
#define UP_TO_192(F) UP_TO_176(F) F(88) F(89) F(90) F(91) F(92) F(93) F(94) F(95)
#define UP_TO_208(F) UP_TO_192(F) F(96) F(97) F(98) F(99) F(100) F(101) F(102) F(103)
#define UP_TO_224(F) UP_TO_208(F) F(104) F(105) F(106) F(107) F(108) F(109) F(110) F(111)
#define UP_TO_240(F) UP_TO_224(F) F(112) F(113) F(114) F(115) F(116) F(117) F(118) F(119)
#define UP_TO_256(F) UP_TO_240(F) F(120) F(121) F(122) F(123) F(124) F(125) F(126) F(127)

#define ACC_TEXT(i) ", %" #i
#define FLOAT_ACC(i) , "+f"(acc[i])
#define INT_ACC(i) , "+r"(acc[i])

#define ISSUE(n, types, first, others, flag, operands, ...)                                        \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0;"                                     \
               "  wgmma.mma_async.sync.aligned.m64n" #n types                                      \
               "  {%0" UP_TO_##n(ACC_TEXT) "}, " operands "; }"                                    \
               : first(acc[0]) UP_TO_##n(others)                                                   \
               : "r"(u32(add)), "l"(b), __VA_ARGS__, "n"(int(TransposeB)))

#define TYPES(n, flag, operands, transposes, ...)                                                  \
  if constexpr (same_type<T, f16>)                                                                 \
    ISSUE(n, "k16.f32.f16.f16", "+f", FLOAT_ACC, flag, operands ", 1, 1" transposes, __VA_ARGS__); \
  else if constexpr (same_type<T, bf16>)                                                           \
    ISSUE(n, "k16.f32.bf16.bf16", "+f", FLOAT_ACC, flag, operands ", 1, 1" transposes,             \
          __VA_ARGS__);                                                                            \
  else if constexpr (same_type<T, e4m3>)                                                           \
    ISSUE(n, "k32.f32.e4m3.e4m3", "+f", FLOAT_ACC, flag, operands ", 1, 1", __VA_ARGS__);          \
  else                                                                                             \
    ISSUE(n, "k32.s32.s8.s8", "+r", INT_ACC, flag, operands, __VA_ARGS__)

// After N come the numbers of the operands that follow the accumulators.
#define SHAPE(n, flag, B, A0, A1, A2, A3, last)                                                    \
  if constexpr (2 * Count == n && same_type<A, u64>) {                                             \
    TYPES(n, flag, "%" #A0 ", %" #B ", p", ", 0, %" #A1, "l"(a));                                  \
  } else if constexpr (2 * Count == n) {                                                           \
    TYPES(n, flag, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p", ", %" #last,            \
          "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));                                                 \
  }

namespace jc {

// Starts acc (64 x N) = a (64 x 32 bytes) times the transpose of b (N x 32 bytes), plus the old
// acc if `add`. `b` is a descriptor; `a` is one too, or a fragment in registers.
template <class T, bool TransposeB = false, class Accumulator, int Count, class A>
INLINE void wgmma(Accumulator (&acc)[Count], A a, u64 b, bool add) {
  static_assert(Count % 8 == 0 && Count <= 128, "N must be a multiple of 16, up to 256");
  SHAPE(16, 8, 9, 10, 11, 12, 13, 14)
  SHAPE(32, 16, 17, 18, 19, 20, 21, 22)
  SHAPE(48, 24, 25, 26, 27, 28, 29, 30)
  SHAPE(64, 32, 33, 34, 35, 36, 37, 38)
  SHAPE(80, 40, 41, 42, 43, 44, 45, 46)
  SHAPE(96, 48, 49, 50, 51, 52, 53, 54)
  SHAPE(112, 56, 57, 58, 59, 60, 61, 62)
  SHAPE(128, 64, 65, 66, 67, 68, 69, 70)
  SHAPE(144, 72, 73, 74, 75, 76, 77, 78)
  SHAPE(160, 80, 81, 82, 83, 84, 85, 86)
  SHAPE(176, 88, 89, 90, 91, 92, 93, 94)
  SHAPE(192, 96, 97, 98, 99, 100, 101, 102)
  SHAPE(208, 104, 105, 106, 107, 108, 109, 110)
  SHAPE(224, 112, 113, 114, 115, 116, 117, 118)
  SHAPE(240, 120, 121, 122, 123, 124, 125, 126)
  SHAPE(256, 128, 129, 130, 131, 132, 133, 134)
}

}  // namespace jc

#undef SHAPE
#undef TYPES
#undef ISSUE
