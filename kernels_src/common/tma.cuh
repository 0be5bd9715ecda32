// Asynchronous copies, by the tensor memory accelerator or by threads, and their tiles' layout.
#pragma once

#include "sync.cuh"

namespace jc {

// What jitcache.TensorMap encodes. It must stay in a __grid_constant__ parameter.
struct alignas(128) TensorMap {
  u8 opaque[128];

  INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Copies the box at these coordinates, innermost first, under an L2 policy.
  INLINE void load(u32 destination, Barrier& done, u64 policy, int x, int y, int z, int w) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%4, %5, %6, %7}], [%2], %3;" ::"r"(destination),
        "l"(this), "r"(done.address()), "l"(policy), "r"(x), "r"(y), "r"(z), "r"(w)
        : "memory");
  }

  // The same to both blocks of a cluster, each at its own `destination` and `done`.
  INLINE void load_to_pair(u32 destination, Barrier& done, int x, int y, int z, int w) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%4, %5, %6, %7}], [%2], %3;" ::"r"(destination),
        "l"(this), "r"(done.address()), "h"(u16(0b11)), "r"(x), "r"(y), "r"(z), "r"(w)
        : "memory");
  }

  INLINE void load_to_pair(u32 destination, Barrier& done, u64 policy, int x, int y, int z,
                           int w) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%5, %6, %7, %8}], [%2], %3, %4;" ::
            "r"(destination), "l"(this), "r"(done.address()), "h"(u16(0b11)), "l"(policy), "r"(x),
        "r"(y), "r"(z), "r"(w)
        : "memory");
  }

  // Copies a box out of shared memory. `wait_for_stores` says when that may be written again.
  INLINE void store(u32 source, int x, int y, int z, int w) const {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group"
                 " [%1, {%2, %3, %4, %5}], [%0]; cp.async.bulk.commit_group;" ::"r"(source),
                 "l"(this), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
  }

  // Copies a box for each slab of a SwizzledTile, to its rows from `row` on.
  template <class Tile>
  INLINE void load_rows(const Tile& tile, int row, Barrier& done, u64 policy, int y, int z,
                        int w) const {
#pragma unroll
    for (int slab = 0; slab < Tile::slabs; ++slab)
      load(tile.box_address(row, slab), done, policy, slab * Tile::slab_columns, y, z, w);
  }
};

// Has TMA copy contiguous bytes, with no map. Their count and both addresses are multiples of 16.
INLINE void copy_bulk(u32 destination, const void* source, u32 bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(destination), "l"(source), "r"(bytes), "r"(done.address())
      : "memory");
}

// Waits until all but this thread's latest `Pending` stores have read their sources.
template <int Pending>
INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// L2 policies: the ordinary one, and the one for data that is read once.
INLINE u64 evict_normal() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

INLINE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Starts a copy of 16 bytes, of which the first `bytes` are read if the source exists.
// The rest are zeros.
INLINE void copy_async(u32 destination, const void* source, bool exists, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(exists ? bytes : 0)
               : "memory");
}

INLINE void copy_float_async(float& destination, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(&destination)),
               "l"(source), "r"(source ? 4 : 0)
               : "memory");
}

INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Rows x Columns of T. A swizzle spans at most 128 bytes, so the columns are cut into slabs of that
// width, each of which holds every row. The copy fills the last slab's spare columns with zeros.
template <class T, int Rows, int Columns>
struct alignas(1024) SwizzledTile {
  static constexpr int rows = Rows;
  static constexpr int row_bytes = Columns * sizeof(T);
  static constexpr int slab_bytes = row_bytes > 64 ? 128 : row_bytes > 32 ? 64 : 32;
  static constexpr int slab_columns = slab_bytes / sizeof(T);
  static constexpr int slabs = ceil_div(row_bytes, slab_bytes);

  u8 bytes[slabs][Rows][slab_bytes];

  // Where a box of one slab's width goes.
  INLINE u32 box_address(int row, int slab) const { return shared_address(bytes[slab][row]); }

  // Where `byte` of `row` is. The swizzle keeps each 16 bytes together.
  INLINE u32 address(u32 row, u32 byte) const {
    return box_address(row, byte / slab_bytes) + in_slab(row, byte);
  }

  // The same byte some rows later. The first row must be a multiple of a slab's 16-byte pieces, and
  // the rows fewer than those.
  static INLINE u32 rows_on(u32 address, u32 rows) {
    return (address ^ in_slab(rows, 0)) + rows * slab_bytes;
  }

  template <class Piece = uint4>
  INLINE Piece& at(u32 row, u32 byte) {
    return reinterpret_cast<Piece&>(bytes[byte / slab_bytes][row][in_slab(row, byte)]);
  }

 private:
  static INLINE u32 in_slab(u32 row, u32 byte) {
    return byte % slab_bytes ^ row * slab_bytes / 128 % (slab_bytes / 16) * 16;
  }
};

}  // namespace jc
