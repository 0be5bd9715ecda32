// Adds up each row of e4m3 weights on the tensor cores, as a product with a constant matrix.
#pragma once

#include "../../common/wgmma.cuh"

namespace jc::prefill {

// 8 x 32 values of 1/4, in shared memory. Each of a row's four lanes so gets a quarter of its sum.
class alignas(128) RowSummer {
 public:
  // A proxy fence and a barrier must follow.
  INLINE void init() {
    constexpr u32 four = 0x28282828;
    for (uint4& piece : quarters) piece = {four, four, four, four};
  }

  // Starts a wgmma that gives `sums[0]` and `sums[2]` for a thread's two rows, over 32 weights.
  INLINE void start(float (&sums)[4], Fragment16x16 weights, bool add) const {
    const u64 unswizzled = shared_address(quarters) >> 4 | sizeof(quarters) / 2 >> 4 << 16;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %9, 0;"
                 "  wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3"
                 "  {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, p, 1, 1; }"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(weights.x), "r"(weights.y), "r"(weights.z), "r"(weights.w), "l"(unswizzled),
                   "r"(u32(add)));
  }

 private:
  uint4 quarters[16];
};

}  // namespace jc::prefill
