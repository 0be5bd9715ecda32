// A variant's sizes, and a block's shared memory and scratch.
#pragma once

#include "../../common/wgmma.cuh"
#include "../split_kv.cuh"
#include "params.cuh"
#include "local.cuh"

namespace jc::latent {

constexpr int tile_rows = warpgroup_rows, tile_keys = 64, stages = 3;
constexpr int warp_rows = 16;  // of a tile, that one warp of a warpgroup has

// A block's warpgroups, in order: two for the values, which also load the tiles, and one for scores.
constexpr int value_groups = 2, value_threads = value_groups * warpgroup_threads;
constexpr int threads = value_threads + warpgroup_threads;

// Eight rows of a tile. They are one piece of a page, which one warp copies with one instruction.
constexpr int group_rows = 8;
using RowGroup = SwizzledTile<u16, group_rows, key_channels>;
constexpr int slab_stride = group_rows * RowGroup::slab_bytes, rotated_slab = RowGroup::slabs - 1;

// Holds 64 rows of Q or 64 tokens. Once a tile's scores are known, its rotated channels are no
// longer needed, and the weights take their place.
struct Tile {
  RowGroup groups[tile_keys / group_rows];

  INLINE u32 address(u32 row, u32 byte) const {
    return groups[row / group_rows].address(row % group_rows, byte);
  }

  template <class Piece = uint4>
  INLINE Piece& at(u32 row, u32 byte) {
    return groups[row / group_rows].at<Piece>(row % group_rows, byte);
  }

  INLINE auto descriptor(int first_slab = 0) const {
    return Descriptor<RowGroup, sizeof(RowGroup)>(groups[0], 0, first_slab);
  }
};

// `Cluster` is 1, or 2 for a pair of blocks that have different rows and share each tile's copies.
template <class ActivationType, class CachedType, int Cluster>
struct Config {
  using Activation = ActivationType;
  using Cached = CachedType;
  static constexpr int cluster = Cluster;
  static constexpr bool widens = sizeof(Cached) == 1;
  static_assert(cluster == 1 || (cluster == 2 && !widens), "only TMA's copies can be shared");
};

// The key tiles of one tile of rows that fall to this block.
struct Segment {
  int request;
  int first_row, rows;
  int first_key, stop_key;
  int tiles;        // none: the block's work is done
  int diagonal;     // the causal rule: token t sees the keys below t + diagonal
  u16 part, parts;  // its place among the segments of these rows
};

// Only a block's first segment can continue a split, and only its last can open one.
template <class T>
struct BlockScratch {
  using Row = NarrowPartial<T, latent_channels>;
  Row opening[tile_rows], continuing[tile_rows];

  INLINE Row* rows_of(int part) { return part == 0 ? opening : continuing; }
};

template <class T>
INLINE BlockScratch<T>& scratch_of(const Params& params, int block) {
  return static_cast<BlockScratch<T>*>(params.scratch)[block];
}

// How the batch's key tiles are divided. Costs are in the time of one.
struct Shares {
  static constexpr int segment_cost = 1;  // of loading Q and storing the result

  int size;
  // Where not 0, every work tile counts as this many key tiles. That is a multiple of `size`, so
  // that no share holds parts of two.
  int pitch;

  INLINE int extent(int key_tiles) const { return pitch ? pitch : key_tiles + segment_cost; }
  INLINE bool may_split() const { return size != pitch; }
};

// How far a block has come in its shares.
struct Progress {
  int position, stop;  // in key tiles of the whole batch
  RaggedCursor request;
};

// The steps of Q K' whose part of Q is in the score warpgroup's registers. No more fit.
constexpr int register_steps = latent_channels / 16 - 1;

using Ring = Pipeline<stages>;

INLINE u32 next_segment_index(u32 index) { return index == 4 ? 0 : index + 1; }

struct Shared {
  // Each segment puts its Q in the ring, and then its tiles of keys.
  Tile tiles[stages];
  SwizzledTile<u16, tile_rows, rotated_channels> q_rotated;
  SwizzledTile<u16, tile_rows, latent_channels - 16 * register_steps> q_rest;
  float rescale[stages][tile_rows];                   // of the result so far
  alignas(8) u8 present[stages][tile_keys / group_rows];  // a bit for each key that exists
  Ring ring;            // only a pair uses `empty`, where each block tells the other
  Segment segments[5];  // each takes two stages or more, so no more are ever in use
  Shares shares;
  Progress progress;

  INLINE Segment& segment(u32 number) { return segments[number]; }

  // Once Q has been taken from a stage, the epilogue of the segment before uses it. It finds each
  // row's softmax here.
  INLINE OnlineSoftmax& finished(int stage, int row) {
    return tiles[stage].at<OnlineSoftmax>(row, 2 * latent_channels);
  }
};
static_assert(sizeof(Shared) <= block_shared_bytes, "the tiles do not fit in shared memory");

// The named barriers. At a stage's own, the score warpgroup hands the tile on to the value ones.
constexpr int handover_barrier = 1;
using ScoreBarrier = WarpGroupBarrier<handover_barrier + stages, warpgroup_threads>;
using ValueBarrier = WarpGroupBarrier<handover_barrier + stages + 1, value_threads>;

// A thread's place in its warpgroup's tile. What follows from it is worked out where this is made,
// and takes no registers through the loops around that.
struct Thread {
  const u32 index = opaque(threadIdx.x), lane = index % warp_size;
  const int group = index / warpgroup_threads;
  const int first_row = index % warpgroup_threads / warp_size * warp_rows;  // of its warp

  // Of its accumulators.
  INLINE int row(int half) const { return first_row + lane / 4 + 8 * half; }

  // Where its part of the fragment is that has the 16 columns from 16 * step.
  template <class AnyTile>
  INLINE u32 fragment_address(const AnyTile& tile, int step, int first_slab = 0) const {
    const u32 first = tile.address(first_row + lane % 16, lane / 16 * 16);
    return (first ^ step % 4 * 32) + (first_slab + step / 4) * slab_stride;
  }
};

}  // namespace jc::latent
