// The split-KV reduction. It merges the partial results of a block's warps in shared memory, and
// then those of a request's blocks in scratch.
#pragma once

#include "schedule.cuh"

namespace jc::decode {

template <class C>
using RowSlice = Slice<C::head_dim, C::rows == 8 ? 1 : 4>;

// Spreads the slices of `rows` rows over the consumer threads.
template <class C, class Visit>
INLINE void for_each_slice(int rows, Visit visit) {
  constexpr u32 per_row = RowSlice<C>::per_row;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < rows * per_row; i += C::consumer_threads)
    visit(i / per_row, i % per_row);
}

template <class C>
INLINE void write_output(const Params& params, Row row, int slice, RowSlice<C> result,
                         float scale) {
  const OnlineSoftmax softmax = result.softmax;
  const float mean = C::sinks ? softmax.normaliser(params.sinks[row.head]) : softmax.normaliser();
  result.multiply(scale * mean);
  auto* out = static_cast<typename C::Output*>(params.out) + row.token * params.out_strides.token +
              row.head * params.out_strides.head;
  result.store_output(out, slice);

  const i64 heads = gridDim.x / params.blocks_per_head * params.group_size;
  if (C::stats && slice == 0) params.stats[row.token * heads + row.head] = softmax.statistics();
}

// Takes the warps' results from `shared.partials`. If the block had the whole request, they become
// the output. If not they go to scratch, and the request's last block to arrive writes the output.
template <class C>
INLINE void finish_segment(const Params& params, const Rows<C>& rows, const Segment<C>& segment,
                           float scale, const Shared<C>& shared) {
  const int first_block = blockIdx.x * gridDim.y + segment.first_block;
  const auto scratch = [&](int part) {
    auto& block = static_cast<BlockScratch<C>*>(params.scratch)[first_block + part];
    return part == 0 ? block.opening : block.continuing;
  };

  for_each_slice<C>(rows.count, [&](int row, int slice) {
    const auto of_warp = [&](int warp) -> auto& { return shared.partials[warp][row]; };
    const auto result = RowSlice<C>::template merge<C::kv_warps>(C::kv_warps, slice, of_warp);
    if (segment.blocks == 1)
      write_output<C>(params, rows[row], slice, result, scale);
    else
      result.store(scratch(blockIdx.y - segment.first_block)[row], slice);
  });
  ConsumerBarrier<C>::sync();
  if (segment.blocks == 1) return;

  const bool last = threadIdx.x == 0 && arrive_last(params.counters + first_block, segment.blocks);
  if (!ConsumerBarrier<C>::sync_any(last)) return;
  for_each_slice<C>(rows.count, [&](int row, int slice) {
    const auto of_block = [&](int part) -> auto& { return scratch(part)[row]; };
    constexpr int batch = RowSlice<C>::quads == 1 ? 16 : 8;
    const auto result = RowSlice<C>::template merge<batch>(segment.blocks, slice, of_block);
    write_output<C>(params, rows[row], slice, result, scale);
  });
}

}  // namespace jc::decode
