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
  params.splits[blockIdx.x] = opened;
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

// A thread has 32 loads in flight: of more channels where there are fewer parts.
constexpr int loads_in_flight = 32;

INLINE int quads_for(int parts) { return parts <= 4 ? 8 : parts <= 16 ? 2 : 1; }

INLINE int warps_for(Split split) {
  const int slices_per_row = latent_channels / 4 >> 31 - __clz(quads_for(split.parts));
  return ceil_div(split.rows * slices_per_row, warp_size);
}

template <class C, int Quads>
INLINE void merge_slice(const Params& params, int first_block, Split split, u32 warp) {
  using T = typename C::Activation;
  using RowSlice = Slice<latent_channels, Quads>;
  const u32 index = warp * warp_size + lane_id();
  const u32 row = index / RowSlice::per_row, slice = index % RowSlice::per_row;
  if (row >= split.rows) return;
  const auto partial = [&](int part) -> auto& {
    return scratch_of<T>(params, first_block + part * C::cluster).rows_of(part)[row];
  };
  RowSlice total = RowSlice::template merge<loads_in_flight / Quads>(split.parts, slice, partial);
  total.multiply(total.softmax.normaliser());
  total.store_output(reinterpret_cast<T*>(params.row_of(params.out, split.first_row + row)), slice);
  if (slice == 0) store_statistics(params, split.first_row + row, total.softmax);
}

template <class C>
INLINE void merge_splits(const Params& params, Mergers mergers, Split* splits) {
  for (int block = threadIdx.x; block < gridDim.x; block += value_threads)
    splits[block] = params.splits[block];
  ValueBarrier::sync();
  MARK(8);

  // Neighbouring warps are in different blocks, so that few rows still use many SMs.
  const auto [rank, blocks] = mergers;
  RaggedCursor cursor;
  for (int warp = warp_id() * blocks + rank;; warp += value_threads / warp_size * blocks) {
    cursor.seek(warp, gridDim.x, [&](int block) { return warps_for(splits[block]); });
    if (cursor.index >= gridDim.x) return;
    const Split split = splits[cursor.index];
    const int quads = quads_for(split.parts), own = warp - cursor.start;
    if (quads == 8) merge_slice<C, 8>(params, cursor.index, split, own);
    else if (quads == 2) merge_slice<C, 2>(params, cursor.index, split, own);
    else merge_slice<C, 1>(params, cursor.index, split, own);
    __syncwarp();
  }
}

template <class C>
INLINE void finish_splits(const Params& params, Shared& shared, const Segment& last) {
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
