// The split-KV reduction. It merges the partial results of a block's warps in shared memory, and
// then those of a request's blocks in scratch. The order is fixed, so results repeat bit for bit.
#pragma once

#include "schedule.cuh"

namespace jc::decode {

// One thread's channels of a Partial, as float4s. With many rows it takes four of them, so that
// the block waits for memory fewer times.
template <class C>
struct Slice {
  static constexpr int quads = C::rows == 8 ? 1 : 4;
  static constexpr u32 per_row = C::head_dim / (4 * quads);

  float4 values[quads];
  OnlineSoftmax softmax;

  static INLINE int channel(int slice, int quad) { return 4 * (quad * per_row + slice); }

  static INLINE Slice empty() { return {{}, OnlineSoftmax::empty()}; }

  static INLINE Slice load(const Partial<C>& partial, int slice) {
    Slice loaded{{}, partial.softmax};
#pragma unroll
    for (int q = 0; q < quads; ++q)
      loaded.values[q] = *reinterpret_cast<const float4*>(&partial.values[channel(slice, q)]);
    return loaded;
  }

  INLINE void store(Partial<C>& partial, int slice) const {
#pragma unroll
    for (int q = 0; q < quads; ++q)
      *reinterpret_cast<float4*>(&partial.values[channel(slice, q)]) = values[q];
    if (slice == 0) partial.softmax = softmax;
  }

  INLINE void multiply(float f) {
#pragma unroll
    for (float4& v : values) v = {v.x * f, v.y * f, v.z * f, v.w * f};
  }

  // Its maximum must not be above this one's.
  INLINE void add(const Slice& other) {
    const float w = softmax.add(other.softmax);
#pragma unroll
    for (int q = 0; q < quads; ++q) {
      const float4 a = values[q], b = other.values[q];
      values[q] = {a.x + w * b.x, a.y + w * b.y, a.z + w * b.z, a.w + w * b.w};
    }
  }
};

// Merges `count` partial results, with `Batch` of them in flight.
template <class C, int Batch, class PartialAt>
INLINE Slice<C> merge(int count, int slice, PartialAt partial_at) {
  Slice<C> total = Slice<C>::empty();
#pragma unroll 1
  for (int first = 0; first < count; first += Batch) {
    Slice<C> parts[Batch];
    float largest = lowest_float;
#pragma unroll
    for (int i = 0; i < Batch; ++i)
      parts[i] = first + i < count ? Slice<C>::load(partial_at(first + i), slice)
                                   : Slice<C>::empty();
#pragma unroll
    for (const Slice<C>& part : parts) largest = fmaxf(largest, part.softmax.max);
    total.multiply(total.softmax.raise(largest));
#pragma unroll
    for (const Slice<C>& part : parts) total.add(part);
  }
  return total;
}

// Spreads the slices of `rows` rows over the consumer threads.
template <class C, class Visit>
INLINE void for_each_slice(int rows, Visit visit) {
  constexpr u32 per_row = Slice<C>::per_row;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < rows * per_row; i += C::consumer_threads)
    visit(i / per_row, i % per_row);
}

template <class C>
INLINE void write_output(const Params& params, Row row, int slice, Slice<C> result, float scale) {
  const OnlineSoftmax softmax = result.softmax;
  const float mean = C::sinks ? softmax.normaliser(params.sinks[row.head]) : softmax.normaliser();
  result.multiply(scale * mean);
  auto* out = static_cast<typename C::Output*>(params.out) + row.token * params.out_strides.token +
              row.head * params.out_strides.head;
#pragma unroll
  for (int q = 0; q < Slice<C>::quads; ++q)
    store_four(out + Slice<C>::channel(slice, q), result.values[q]);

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
    const Slice<C> result = merge<C, C::kv_warps>(C::kv_warps, slice, of_warp);
    if (segment.blocks == 1)
      write_output(params, rows[row], slice, result, scale);
    else
      result.store(scratch(blockIdx.y - segment.first_block)[row], slice);
  });
  ConsumerBarrier<C>::sync();
  if (segment.blocks == 1) return;

  const bool last = threadIdx.x == 0 && arrive_last(params.counters + first_block, segment.blocks);
  if (!ConsumerBarrier<C>::sync_any(last)) return;
  for_each_slice<C>(rows.count, [&](int row, int slice) {
    const auto of_block = [&](int part) -> auto& { return scratch(part)[row]; };
    constexpr int batch = Slice<C>::quads == 1 ? 16 : 8;
    write_output(params, rows[row], slice, merge<C, batch>(segment.blocks, slice, of_block), scale);
  });
}

}  // namespace jc::decode
