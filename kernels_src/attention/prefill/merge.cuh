// Split-KV's reduction, in the same launch: once every work tile is finished, the consumers of all
// blocks divide the split rows among them.
#pragma once

#include "output.cuh"
#include "schedule.cuh"

namespace jc::prefill {

template <class C>
INLINE void wait_for_all_tiles(const Params& params, const Shared<C>& shared) {
  using Consumers = WarpGroupBarrier<5, C::consumer_threads>;
  Consumers::sync();
  if (threadIdx.x == 0)
    add_and_wait(&params.counters->finished, shared.progress.tiles_taken,
                 shared.balance.tiles[memory_bound] + shared.balance.tiles[compute_bound]);
  Consumers::sync();
}

template <class C>
INLINE void merge_parts(const Params& params, const Shared<C>& shared) {
  using RowSlice = Slice<C::value_dim, 1>;
  const u32 threads = gridDim.x * C::consumer_threads;
  const u32 lane = opaque(threadIdx.x) % warp_size;  // or it holds a register through the mainloop
  // Neighbouring warps are in different blocks, so that few rows still use many SMs.
  u32 slice_index = (threadIdx.x / warp_size * gridDim.x + blockIdx.x) * warp_size + lane;
  const auto* partials = static_cast<const PartialRow<C>*>(params.partials);
  bool has_waited = false;

#pragma unroll 1
  for (int first = 0; first < params.requests; first += warp_size) {
    const Request<C> own(params, first + lane);
    const int own_parts = own.parts(params, shared.balance);
    if (!has_waited) wait_for_all_tiles(params, shared);
    has_waited = true;

    for (u32 split = __ballot_sync(whole_warp, own_parts > 1); split; split &= split - 1) {
      const int owner = __ffs(split) - 1;
      const auto of_request = [&](int value) { return __shfl_sync(whole_warp, value, owner); };
      const int parts = of_request(own_parts), rows = of_request(own.q.extent) * params.heads;
      const int batch_row = of_request(own.q.row), first_token = of_request(own.q.start);
#pragma unroll 1
      for (; slice_index < rows * RowSlice::per_row; slice_index += threads) {
        const u32 row = slice_index / RowSlice::per_row, slice = slice_index % RowSlice::per_row;
        const OutputRow<C> out{params, batch_row, int(first_token + row / params.heads),
                               int(row % params.heads)};
        const auto partial = [&](int part) -> auto& { return partials[row * parts + part]; };
        RowSlice total = RowSlice::template merge<16>(parts, slice, partial);
        total.multiply(out.normaliser(total.softmax));
        total.store_output(out.address(), slice);
        if (C::stats && slice == 0) out.store_statistics(total.softmax);
      }
      slice_index -= rows * RowSlice::per_row;
      partials += rows * parts;
    }
  }
  if (threadIdx.x == 0) leave(*params.counters);
}

}  // namespace jc::prefill
