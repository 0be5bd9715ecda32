// Keeps the blocks of a launch that is bound by memory in step.
//
// When DRAM is saturated, some SMs get a third more of it than others. They finish early, and the
// rest are then too few to saturate it. So a block that is ahead of the mean pauses for a moment.
// No block ever waits for another.
#pragma once

#include "params.cuh"

namespace jc::latent {

// One thread of a block uses it. The counter has the running blocks in its top byte, and below that
// the sum of their steps.
class Pacer {
 public:
  INLINE void step(u32* counter) {
    const float lead = steps - 1 - __fdividef(seen & one_block - 1, seen / one_block);
    if (seen >= one_block && lead > LEAD) __nanosleep(fminf(lead - LEAD, 4) * PACE);
    seen = atomicAdd(counter, steps++ ? 1 : one_block + 1);  // not needed until the next step
  }

  INLINE void leave(u32* counter) const {
    if (steps) atomicSub(counter, one_block + steps);
  }

 private:
  static constexpr u32 one_block = 1 << 24;
  int steps = 0;
  u32 seen = 0;
};

}  // namespace jc::latent
