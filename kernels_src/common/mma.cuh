// Warp-level tensor-core instructions.
//
// In every fragment, lane 4g + t holds columns 2t and 2t + 1 of row g of each 8x8 quarter.
#pragma once

#include "numeric.cuh"

namespace jc {

INLINE int fragment_row() { return lane_id() / 4; }
INLINE int fragment_column() { return lane_id() % 4 * 2; }

// 16x16 values of 16 bits: x and y are the left quarters, top first; z and w the right ones.
using Fragment16x16 = uint4;

// Lanes 0-15 give the addresses of the rows' left halves, and lanes 16-31 of their right halves.
INLINE Fragment16x16 load_fragment(u32 address) {
  Fragment16x16 f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
               : "r"(address)
               : "memory");
  return f;
}

INLINE Fragment16x16 load_fragment_transposed(u32 address) {
  Fragment16x16 f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %2, %1, %3}, [%4];"
               : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
               : "r"(address)
               : "memory");
  return f;
}

INLINE void store_fragment(u32 address, Fragment16x16 f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(f.x), "r"(f.y), "r"(f.z), "r"(f.w)
               : "memory");
}

INLINE u32 transpose_8x8(u32 quarter) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(quarter));
  return quarter;
}

// sum (16x8) += a (16x16) times the transpose of b (8x16).
template <class T>
INLINE void mma(float (&sum)[4], Fragment16x16 a, uint2 b) {
#define MMA(type)                                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])             \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (same_type<T, f16>) MMA("f16"); else MMA("bf16");
#undef MMA
}

}  // namespace jc
