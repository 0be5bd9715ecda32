// Deals the tiles of a whole batch evenly over a fixed grid, from the lengths on the device.
//
// All requests' tiles form one line, of which each row of the grid takes an equal share. The
// grid's columns are the KV heads, so the heads of a page are read at about the same time.
#pragma once

#include "config.cuh"

namespace jc::decode {

// The tokens of one request that fall to this block.
struct Segment {
  int request;
  int begin, end;
  int first_block, blocks;  // the rows of the grid that share the request
};

// Every warp walks its own copy, so the warps agree with no message between them.
template <class C>
class Schedule {
 public:
  INLINE Schedule(const Params& params, int capacity) : params(params), capacity(capacity) {
    int total = 0, longest = 0;
#pragma unroll 4
    for (int r = lane_id(); r < params.requests; r += warp_size) {
      const int tiles = tiles_of(length_of(r));
      total += tiles;
      longest = max(longest, tiles);
    }
    total = __reduce_add_sync(whole_warp, total);
    longest = __reduce_max_sync(whole_warp, longest);

    share = max(ceil_div(total, gridDim.y), least_share(longest));
    position = blockIdx.y * share;
    stop = min(total, position + share);
    if (!done()) seek();
  }

  INLINE bool done() const { return position >= stop; }

  INLINE Segment next() {
    const int length = length_of(request), request_stop = request_start + tiles_of(length);
    Segment segment;
    segment.request = request;
    segment.begin = (position - request_start) * C::tile_tokens;
    position = min(request_stop, stop);
    segment.end = min(length, (position - request_start) * C::tile_tokens);
    segment.first_block = request_start / share;
    segment.blocks = (request_stop - 1) / share - segment.first_block + 1;
    ++request;
    request_start = request_stop;
    return segment;
  }

 private:
  INLINE int length_of(int r) const { return min(max(params.seq_lens[r], 0), capacity); }

  // An empty request counts as one tile, so that a block writes its zeros.
  static INLINE int tiles_of(int length) { return max(ceil_div(length, C::tile_tokens), 1); }

  // A request of n tiles in shares of s takes s tile times to read, and then one block merges n / s
  // partial results. The sum is least where s grows as the root of n.
  static INLINE int least_share(int tiles) {
    constexpr float merge_cost = 0.12f;  // of one partial result, in tile times
    const float square = tiles * merge_cost;
    return __float2int_ru(square * rsqrtf(square));
  }

  // Finds the request that holds `position`, 32 requests a step.
  INLINE void seek() {
    for (int passed = warp_size; passed == warp_size; request += passed) {
      const int mine = request + lane_id();
      const int tiles = mine < params.requests ? tiles_of(length_of(mine)) : 0;
      const int my_stop = request_start + warp_inclusive_sum(tiles);
      passed = __popc(__ballot_sync(whole_warp, my_stop <= position));
      if (passed) request_start = __shfl_sync(whole_warp, my_stop, passed - 1);
    }
  }

  const Params& params;
  const int capacity;
  int share, position, stop;  // in tiles along the line
  int request = 0, request_start = 0;
};

}  // namespace jc::decode
