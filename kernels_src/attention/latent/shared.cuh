// A block's shared memory, which is full to the last byte.
#pragma once

#include "schedule.cuh"

namespace jc::latent {

using Cursor = Pipeline<stages>::Cursor;

// A block's latest segments. While the score warpgroup works on one, the schedule is two ahead, and
// the value warpgroups may be two behind.
struct SegmentRing {
  static constexpr u32 size = 5, lead = 2;
  Segment at[size];

  static INLINE u32 after(u32 index) { return index == size - 1 ? 0 : index + 1; }
  static INLINE u32 before(u32 index) { return index == 0 ? size - 1 : index - 1; }
};

struct Shared {
  // The ring. Each segment puts its Q in one stage, and then its tiles of keys in the next ones.
  Tile tiles[stages];
  SwizzledTile<u16, tile_rows, rotated_channels> q_rotated;
  SwizzledTile<u16, tile_rows, latent_channels - 16 * register_steps> q_rest;

  float rescale[stages][tile_rows];                       // the result so far, before a tile
  alignas(8) u8 present[stages][tile_keys / group_rows];  // a bit for each key that exists
  Barrier full[stages];
  union {
    Barrier free_in_twin[stages];  // for a pair
    Barrier landed;                // for an 8-bit tile, which is full only once it is widened
  };

  SegmentRing segments;
  Shares shares;
  Progress progress;

  template <class C>
  INLINE void init() {
    for (int stage = 0; stage < stages; ++stage) {
      full[stage].init(value_threads);
      if constexpr (C::cluster == 2) free_in_twin[stage].init(1);
    }
    if constexpr (C::widens) landed.init(value_threads);
    segments.at[SegmentRing::before(0)] = {};
    fence_proxy_async();
  }

  // Once Q has been taken from a stage, the epilogue of the segment before uses it. It finds each
  // row's softmax here.
  INLINE OnlineSoftmax& finished(int stage, int row) {
    return tiles[stage].at<OnlineSoftmax>(row, 2 * latent_channels);
  }
};
static_assert(sizeof(Shared) <= block_shared_bytes, "the tiles do not fit in shared memory");

}  // namespace jc::latent
