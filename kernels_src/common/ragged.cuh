// Batches whose members differ in size, which only the device knows.
#pragma once

#include "base.cuh"

namespace jc {

// The tokens of requests that lie one after another, or that each have a padded row.
// jitcache/ops/ragged.py packs this.
struct Lengths {
  const int* bounds;  // cumulative; null where padded
  const int* counts;  // may be null: then no row has padding
  int most;           // tokens in all, or in a row

  struct Span {
    int row, start, length;
    int extent;  // with its padding
  };

  INLINE Span of(int request) const {
    if (!bounds) return {request, 0, counts ? clamp(counts[request], 0, most) : most, most};
    const int start = clamp(bounds[request], 0, most);
    const int length = clamp(bounds[request + 1], start, most) - start;
    return {0, start, length, length};
  }
};

// Walks forward over members that lie end to end on a line. The whole warp must use it.
struct Seeker {
  int index = 0, start = 0;

  // Stops at the member that holds `position`, or past the last. Takes 32 members a step.
  template <class SizeOf>
  INLINE void seek(int position, int members, SizeOf size_of) {
    for (int passed = warp_size; passed == warp_size && index < members; index += passed) {
      const int mine = index + lane_id();
      const int my_stop = start + warp_inclusive_sum(mine < members ? size_of(mine) : 0);
      passed = __popc(__ballot_sync(whole_warp, my_stop <= position));
      if (passed) start = __shfl_sync(whole_warp, my_stop, passed - 1);
    }
  }
};

}  // namespace jc
