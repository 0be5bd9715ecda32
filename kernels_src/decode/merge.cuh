// Joins partial results: a team's warps in shared memory, then a request's blocks in scratch.
// Both go in a fixed order, so results repeat bit for bit.
#pragma once

#include "schedule.cuh"

namespace jc::decode {

// Four channels of a Partial.
struct Quad {
  float4 values;
  Softmax softmax;

  static INLINE Quad empty() { return {{0, 0, 0, 0}, Softmax::empty()}; }

  template <class C>
  static INLINE Quad load(const Partial<C>& partial, int channel) {
    return {*reinterpret_cast<const float4*>(&partial.values[channel]), partial.softmax};
  }

  template <class C>
  INLINE void store(Partial<C>& partial, int channel) const {
    *reinterpret_cast<float4*>(&partial.values[channel]) = values;
    if (channel == 0) partial.softmax = softmax;
  }

  template <class T>
  INLINE void store_normalised(u16* destination, float scale) const {
    const float f = scale * softmax.normaliser();
    *reinterpret_cast<uint2*>(destination) = {pack<T>(values.x * f, values.y * f),
                                              pack<T>(values.z * f, values.w * f)};
  }
};

// Merges `count` partial results, with `Batch` loads in flight.
template <int Batch, class PartialAt>
INLINE Quad merge(int count, int channel, PartialAt partial_at) {
  Quad total = Quad::empty();
  float4& sum = total.values;
#pragma unroll 1
  for (int first = 0; first < count; first += Batch) {
    Quad parts[Batch];
    float largest = lowest_float;
#pragma unroll
    for (int i = 0; i < Batch; ++i)
      parts[i] = first + i < count ? Quad::load(partial_at(first + i), channel) : Quad::empty();
#pragma unroll
    for (const Quad& part : parts) largest = fmaxf(largest, part.softmax.max);

    const float f = total.softmax.raise(largest);
    sum = {sum.x * f, sum.y * f, sum.z * f, sum.w * f};
#pragma unroll
    for (const auto& [v, softmax] : parts) {
      const float w = total.softmax.add(softmax);
      sum = {sum.x + w * v.x, sum.y + w * v.y, sum.z + w * v.z, sum.w + w * v.w};
    }
  }
  return total;
}

// Spreads the channels of `heads` heads over the consumer threads.
template <class C, class Visit>
INLINE void for_each_quad(int heads, Visit visit) {
  constexpr u32 per_head = C::head_dim / 4;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < heads * per_head; i += C::consumer_threads)
    visit(i / per_head, i % per_head * 4);
}

template <class C>
using ConsumerBarrier = WarpGroupBarrier<1, C::consumer_threads>;

// Takes the warps' results from `shared.partials`. If the block had the whole request, they become
// the output. If not they go to scratch, and the request's last block to arrive writes the output.
template <class C>
INLINE void finish_segment(const Params& params, Heads heads, Segment segment, float v_scale,
                           const Shared<C>& shared) {
  const auto write_output = [&](Quad quad, int head, int channel) {
    u16* row = params.out_row(segment.request, heads.first + head);
    quad.store_normalised<typename C::Activation>(row + channel, v_scale);
  };
  const int first_block = blockIdx.x * gridDim.y + segment.first_block;
  const auto scratch = [&](int part) {
    auto& block = static_cast<BlockScratch<C>*>(params.scratch)[first_block + part];
    return part == 0 ? block.opening : block.continuing;
  };

  for_each_quad<C>(heads.count, [&](int head, int channel) {
    const auto of_warp = [&](int warp) -> auto& { return shared.partials[warp][head]; };
    const Quad quad = merge<C::team_size>(C::team_size, channel, of_warp);
    if (segment.blocks == 1)
      write_output(quad, head, channel);
    else
      quad.store(scratch(blockIdx.y - segment.first_block)[head], channel);
  });
  ConsumerBarrier<C>::sync();
  if (segment.blocks == 1) return;

  const bool last = threadIdx.x == 0 && arrive_last(params.counters + first_block, segment.blocks);
  if (!ConsumerBarrier<C>::sync_any(last)) return;
  for_each_quad<C>(heads.count, [&](int head, int channel) {
    const auto of_block = [&](int part) -> auto& { return scratch(part)[head]; };
    write_output(merge<16>(segment.blocks, channel, of_block), head, channel);
  });
}

}  // namespace jc::decode
