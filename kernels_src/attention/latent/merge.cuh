// Split-KV's reduction, in the same launch: once every block has stored its partial results, their
// value warps divide the split rows among them.
//
// A block that waited for one that has not started could keep it from ever starting, as when
// another kernel holds some SMs. So a block stays to merge only if all have started. The last to
// start always does.
#pragma once

#include "../split_kv.cuh"
#include "shared.cuh"

namespace jc::latent {

// Only a block's first segment can continue a split, and only its last can open one.
template <class T>
struct BlockPartials {
  NarrowPartial<T, latent_channels> opening[tile_rows], continuing[tile_rows];
};

template <class T>
INLINE auto* partial_rows(const Params& params, int block, int part) {
  auto& partials = static_cast<BlockPartials<T>*>(params.partials)[block];
  return part == 0 ? partials.opening : partials.continuing;
}

template <class C>
class Merger {
  using T = typename C::Activation;

  // A team of threads merges a row, or some of its parts. A task is a block's work at one time:
  // a row for each team, or else one row of many parts, which the teams divide.
  using TeamSlice = Slice<latent_channels, 8>;
  static constexpr int teams = value_threads / TeamSlice::per_row;
  static constexpr int few_parts = 12;

 public:
  // It takes over the ring's memory.
  INLINE Merger(const Params& params, Shared& shared)
      : params(params), memory(reinterpret_cast<Memory&>(shared.tiles)) {}

  INLINE void run(const Segment& last) {
    const bool opens = last.part == 0 && last.parts > 1;
    ValueBarrier::sync();
    if (threadIdx.x == 0) wait_for_others({last.first_row, opens ? last.rows : 0, last.parts});
    ValueBarrier::sync();

    Counters& counters = *params.counters;
    const bool is_last = threadIdx.x == value_threads - 1 &&
                         atomicInc(&counters.exited, gridDim.x - 1) == gridDim.x - 1;
    if (memory.mergers) merge_all();
    if (is_last) counters.started = counters.finished = 0;
  }

 private:
  struct Memory {
    int rank, mergers;  // no mergers, to a block that is not one
    Partial<latent_channels> of_teams[teams];
    Split splits[1024];  // of each block, and no GPU has so many SMs
  };

  INLINE void wait_for_others(Split opened) {
    Counters& counters = *params.counters;
    params.splits[blockIdx.x] = opened;
    const bool stays = load_and_acquire(&counters.started) == gridDim.x;
    const u32 own = 1 + (stays << 16);
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(&counters.finished), "r"(own)
                 : "memory");
    u32 now = before + own;
    if (stays && u16(now) != gridDim.x)
      spin_until([&] { return u16(now = load_and_acquire(&counters.finished)) == gridDim.x; });
    memory.rank = before >> 16;
    memory.mergers = stays ? now >> 16 : 0;
  }

  INLINE void merge_all() {
    for (int block = threadIdx.x; block < gridDim.x; block += value_threads)
      memory.splits[block] = params.splits[block];
    ValueBarrier::sync();

    RaggedCursor cursor;
    for (int task = memory.rank;; task += memory.mergers) {
      cursor.seek(task, gridDim.x, [&](int block) {
        const Split split = memory.splits[block];
        return split.parts <= few_parts ? ceil_div(split.rows, teams) : split.rows;
      });
      if (cursor.index >= gridDim.x) return;
      merge_task(cursor.index, task - cursor.start);
    }
  }

  INLINE void merge_task(int first_block, int task) {
    const Split split = memory.splits[first_block];
    const int team = threadIdx.x / TeamSlice::per_row, slice = threadIdx.x % TeamSlice::per_row;
    const bool few = split.parts <= few_parts;
    const int row = few ? task * teams + team : task;
    const int first_part = few ? 0 : team, step = few ? 1 : teams;
    const int count = few ? split.parts : ceil_div(split.parts - team, teams);

    const auto partial = [&](int i) -> auto& {
      const int part = first_part + i * step;
      return partial_rows<T>(params, first_block + part * C::cluster, part)[row];
    };
    const auto total = TeamSlice::template merge<4>(row < split.rows ? count : 0, slice, partial);
    if (few) {
      if (row < split.rows) store(total, split.first_row + row, slice);
    } else {
      total.store(memory.of_teams[team], slice);
      ValueBarrier::sync();
      merge_teams(split.first_row + row);
      ValueBarrier::sync();
    }
    __syncwarp();
  }

  INLINE void merge_teams(int row) {
    using RowSlice = Slice<latent_channels, 1>;
    const auto of_team = [&](int team) -> auto& { return memory.of_teams[team]; };
    if (const int slice = threadIdx.x; slice < RowSlice::per_row)
      store(RowSlice::template merge<teams / 2>(teams, slice, of_team), row, slice);
  }

  template <class AnySlice>
  INLINE void store(AnySlice total, int row, int slice) const {
    total.multiply(total.softmax.normaliser());
    total.store_output(reinterpret_cast<T*>(params.row_of(params.out, row)), slice);
    if (slice == 0) params.store_statistics(row, total.softmax);
  }

  const Params& params;
  Memory& memory;
};

}  // namespace jc::latent
