// Split-KV's reduction, in the same launch: once every block has stored its partial results, their
// value warps divide the split rows among them.
//
// A block that waited for one that has not started could keep it from ever starting, as when
// another kernel holds some SMs. So a block stays to merge only if all have started. The last to
// start always does.
#pragma once

#include "output.cuh"

namespace jc::latent {

INLINE u32 load_acquire(const u32& counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(&counter) : "memory");
  return value;
}

// The blocks that merge. To one that does not, there are none.
struct Mergers {
  int rank, count;
};

// One thread calls this, after the block's stores.
INLINE Mergers wait_for_other_blocks(const Params& params, Split opened) {
  Counters& counters = *params.counters;
  static_cast<BlockScratch*>(params.scratch)[blockIdx.x].opened = opened;
  const bool stays = load_acquire(counters.started) == gridDim.x;
  u32 now;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(now)
               : "l"(&counters.finished), "r"(1 + (stays << 16))
               : "memory");
  const int rank = now >> 16;
  now += 1 + (stays << 16);
  if (stays && u16(now) != gridDim.x)
    spin_until([&] { return u16(now = load_acquire(counters.finished)) == gridDim.x; });
  return {rank, stays ? int(now >> 16) : 0};
}

// A warp merges a whole row of few parts, or a quarter of a row of many.
constexpr int few_parts = 4;

INLINE int warps_for(Split split) { return split.rows * (split.parts <= few_parts ? 1 : 4); }

template <class C, int Quads, int Batch>
INLINE void merge_slice(const Params& params, int first_block, Split split, u32 warp) {
  using RowSlice = Slice<latent_channels, Quads>;
  const u32 index = warp * warp_size + lane_id();
  const u32 row = index / RowSlice::per_row, slice = index % RowSlice::per_row;
  RowSlice total = RowSlice::template merge<Batch>(split.parts, slice, [&](int part) -> auto& {
    return partial_rows(params, first_block + part * C::cluster, part)[row];
  });
  total.multiply(output_factor(params, total.softmax));
  u8* out = params.row_of(params.out, split.first_row + row);
  total.store_output(reinterpret_cast<typename C::Activation*>(out), slice);
  if (slice == 0) store_statistics(params, split.first_row + row, total.softmax);
}

template <class C>
INLINE void merge_splits(const Params& params, Mergers mergers, Split* splits) {
  for (int block = threadIdx.x; block < gridDim.x; block += value_threads)
    splits[block] = static_cast<const BlockScratch*>(params.scratch)[block].opened;
  ValueBarrier::sync();
  MARK(8);

  // Neighbouring warps are in different blocks, so that few rows still use many SMs.
  const auto [rank, blocks] = mergers;
  RaggedCursor cursor;
  for (int warp = warp_id() * blocks + rank;; warp += value_threads / warp_size * blocks) {
    cursor.seek(warp, gridDim.x, [&](int block) { return warps_for(splits[block]); });
    if (cursor.index >= gridDim.x) return;
    const Split split = splits[cursor.index];
    if (split.parts <= few_parts)
      merge_slice<C, 4, few_parts>(params, cursor.index, split, warp - cursor.start);
    else
      merge_slice<C, 1, 16>(params, cursor.index, split, warp - cursor.start);
  }
}

template <class C>
INLINE void finish_splits(const Params& params, Shared& shared, u32 segments) {
  const Segment& last = shared.segment(max(segments, 1) - 1);
  const Split opened{last.first_row, last.part == 0 && last.parts > 1 ? last.rows : 0, last.parts};
  // The ring has no more use for its tiles.
  auto& mergers = reinterpret_cast<Mergers&>(shared.tiles[0]);
  auto* splits = reinterpret_cast<Split*>(&shared.tiles[1]);
  ValueBarrier::sync();
  if (threadIdx.x == 0) mergers = wait_for_other_blocks(params, opened);
  ValueBarrier::sync();
  MARK(7);
  const bool is_last = threadIdx.x == value_threads - 1 &&
                       atomicInc(&params.counters->exited, gridDim.x - 1) == gridDim.x - 1;
  if (mergers.count) merge_splits<C>(params, mergers, splits);
  if (is_last) params.counters->started = params.counters->finished = 0;
  MARK(9);
}

}  // namespace jc::latent
