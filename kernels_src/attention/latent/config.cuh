// What is fixed at compile time: a variant, the warpgroups, and the layout of a tile.
#pragma once

#include "../../common/wgmma.cuh"
#include "params.cuh"

namespace jc::latent {

// `Cluster` is 1, or 2 for a pair of blocks that have different rows and share each tile's copies.
template <class ActivationType, class CachedType, int Cluster>
struct Config {
  using Activation = ActivationType;
  using Cached = CachedType;
  static constexpr int cluster = Cluster;
  static constexpr bool widens = sizeof(Cached) == 1;
  static_assert(cluster == 1 || (cluster == 2 && !widens), "only a 16-bit tile can be shared");
};

constexpr int tile_rows = warpgroup_rows, tile_keys = 64, stages = 3;
constexpr int warp_rows = tile_rows / 4;

// The warpgroups, in order: two for the values, which also load the tiles, and one for the scores.
constexpr int value_groups = 2, value_threads = value_groups * warpgroup_threads;
constexpr int threads = value_threads + warpgroup_threads;
constexpr int value_registers = 160, score_registers = 184;

// The steps of Q K' whose part of Q is in registers. No more fit: ptxas keeps 26 from any wgmma.
constexpr int register_steps = latent_channels / 16 - 1;

// The named barriers. At a stage's own, the score warpgroup hands its tile on to the value ones.
constexpr int handover_barrier = 1;
using ScoreBarrier = WarpGroupBarrier<handover_barrier + stages, warpgroup_threads>;
using ValueBarrier = WarpGroupBarrier<handover_barrier + stages + 1, value_threads>;

// Eight rows of a tile. They are contiguous in a page, and one TMA instruction copies them.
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

// A thread's place in the block. What follows from it is worked out where this is made, and takes
// no registers through the loops around that.
struct Thread {
  const u32 index = opaque(threadIdx.x), warp = index / warp_size, lane = index % warp_size;
  const int warpgroup = index / warpgroup_threads;
  const int first_row = warp % 4 * warp_rows;  // of its warp's accumulators

  INLINE int row(int half) const { return first_row + lane / 4 + 8 * half; }

  // Where its part is of the fragment that has its warp's rows, and 16 columns from 16 * step.
  // Past the first slab, this holds only for a Tile.
  template <class AnyTile>
  INLINE u32 fragment_address(const AnyTile& tile, int step, int first_slab = 0) const {
    const u32 first = tile.address(first_row + lane % 16, lane / 16 * 16);
    return (first ^ step % 4 * 32) + (first_slab + step / 4) * slab_stride;
  }
};

}  // namespace jc::latent
