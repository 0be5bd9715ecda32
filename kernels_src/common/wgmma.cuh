// Hopper's asynchronous tensor-core instructions, which four warps issue together.
//
// Warp w of the warpgroup has rows 16w to 16w + 15 of the accumulators. Of each 8 columns a lane
// has four: `fragment_column()` and the next, in `fragment_row()` and then in the row 8 later.
#pragma once

#include "mma.cuh"
#include "tma.cuh"
#include "wgmma_shapes.cuh"

namespace jc {

constexpr int warpgroup_threads = 4 * warp_size;
constexpr int warpgroup_rows = 64;

// The row of a thread's first accumulators, with the block's warpgroups stacked along M.
INLINE int own_row() { return threadIdx.x / warp_size * 16 + fragment_row(); }

// Where a thread's accumulator of this index lies: 0 or 1 times 8 rows below its first one, and how
// many columns to the right.
INLINE constexpr int row_half_of(int index) { return index / 2 % 2; }
INLINE constexpr int column_of(int index) { return index / 4 * 8 + index % 2; }

// Comes between other uses of their registers and a batch of wgmmas.
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving other uses of the accumulators across this point.
template <class Accumulator, int Count>
INLINE void fence_registers(Accumulator (&acc)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i)
    if constexpr (same_type<Accumulator, float>) asm volatile("" : "+f"(acc[i])::"memory");
    else asm volatile("" : "+r"(acc[i])::"memory");
}

// Waits for all but the latest `Pending` batches. Pass the accumulators that are then read.
template <int Pending, class... Accumulators>
INLINE void wgmma_wait(Accumulators&... acc) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (fence_registers(acc), ...);
}

// wgmma's shared-memory matrix descriptor, for a part of a SwizzledTile. With a `GroupStride`, the
// matrix is an array of tiles of 8 rows, that many bytes apart.
template <class Tile, u32 GroupStride = 8 * Tile::slab_bytes>
class Descriptor {
 public:
  INLINE explicit Descriptor(const Tile& tile, int first_row = 0, int first_slab = 0)
      : low(in_block(tile.box_address(first_row, first_slab)) >> 4 | slab_stride >> 4 << 16) {}

  // One step along K: 32 bytes of each row.
  INLINE u64 columns(int step) const {
    return at(32 * step / Tile::slab_bytes * slab_stride + 32 * step % Tile::slab_bytes);
  }

  // 16 whole rows, for an operand that is transposed.
  INLINE u64 rows(int step) const { return at(2 * step * GroupStride); }

 private:
  static constexpr u32 slab_stride = Tile::rows * Tile::slab_bytes;
  static constexpr u32 swizzle = Tile::slab_bytes == 128 ? 1 : Tile::slab_bytes == 64 ? 2 : 3;
  static constexpr u64 high = swizzle << 30 | GroupStride >> 4;

  // In a cluster, an address's high bits have the block's rank, which would spill into the stride.
  static INLINE u32 in_block(u32 address) { return address & 0x3ffff; }

  INLINE u64 at(u32 offset) const { return high << 32 | low + (offset >> 4); }

  const u32 low;
};

// Moves registers from producer to consumer warpgroups. Each role must be one branch of one if.
template <int Count>
INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace jc
