// Hopper's asynchronous tensor-core instructions, which four warps issue together.
//
// Warp w of the four has rows 16w to 16w + 15 of the sums. For each 8 columns a lane has four sums:
// `fragment_column()` and the next, in `fragment_row()` and then in the row 8 later.
#pragma once

#include "mma.cuh"
#include "tma.cuh"
#include "wgmma_shapes.cuh"

namespace jc {

constexpr int group_threads = 4 * warp_size;
constexpr int group_rows = 64;

// The row of a thread's first sums, where the block's first warpgroups lie one below another.
INLINE int own_row() { return threadIdx.x / warp_size * 16 + fragment_row(); }

INLINE constexpr int row_half_of(int sum) { return sum / 2 % 2; }
INLINE constexpr int column_of(int sum) { return sum / 4 * 8 + sum % 2; }  // from the lane's first

// Comes between other uses of their registers and a batch of wgmmas.
INLINE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving the sums' other uses across this point.
template <class Sum, int Count>
INLINE void pin(Sum (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i)
    if constexpr (same_type<Sum, float>) asm volatile("" : "+f"(sums[i])::"memory");
    else asm volatile("" : "+r"(sums[i])::"memory");
}

// Waits for all but the latest `Later` batches. Name the sums that are then read.
template <int Later, class... Sums>
INLINE void await_wgmmas(Sums&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Later) : "memory");
  (pin(sums), ...);
}

// Names a part of a SwizzledTile to wgmma.
template <class Tile>
class Descriptor {
 public:
  INLINE explicit Descriptor(const Tile& tile, int first_row = 0)
      : low(tile.box_address(first_row, 0) >> 4 | slab_stride >> 4 << 16) {}

  // 32 bytes of each row.
  INLINE u64 columns(int step) const {
    return at(32 * step / Tile::slab_bytes * slab_stride + 32 * step % Tile::slab_bytes);
  }

  // 16 whole rows, for an operand that is transposed.
  INLINE u64 rows(int step) const { return at(16 * step * Tile::slab_bytes); }

 private:
  static constexpr u32 slab_stride = Tile::rows * Tile::slab_bytes;
  static constexpr u32 swizzle = Tile::slab_bytes == 128 ? 1 : Tile::slab_bytes == 64 ? 2 : 3;
  static constexpr u64 high = swizzle << 30 | 8 * Tile::slab_bytes >> 4;

  INLINE u64 at(u32 offset) const { return high << 32 | low + (offset >> 4); }

  const u32 low;
};

// Warpgroups trade registers. Each role must be one branch of a single if.
template <int Count>
INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace jc
