// Ragged batches: requests or experts whose sizes only the device knows.
#pragma once

#include "base.cuh"

namespace jc {

// Where each request's tokens are: packed end to end, or in a padded row of its own.
struct Lengths {
  const int* cu_seqlens;  // null where padded
  const int* lens;        // may be null: then no request has unused tokens
  int max_tokens;         // of the whole tensor where packed, or else of one row

  struct Span {
    int row, start, length;
    int extent;  // with its unused tokens
  };

  // It has no branch, so that its loads are in flight together.
  INLINE Span of(int request) const {
    const int first = cu_seqlens ? cu_seqlens[request] : 0;
    const int stop = cu_seqlens ? cu_seqlens[request + 1] : max_tokens;
    const int used = lens ? lens[request] : max_tokens;
    const int start = min(max(first, 0), max_tokens);
    const int extent = min(max(stop, start), max_tokens) - start;
    return {cu_seqlens ? 0 : request, start, min(max(used, 0), extent), extent};
  }
};

// A forward-only search in the prefix sum of the members' sizes, which it works out on the way.
// The whole warp must use it.
struct RaggedCursor {
  int index = 0, start = 0;  // the current member, and the sum of the sizes before it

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
