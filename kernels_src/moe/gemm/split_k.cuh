// Split-K: joins the sums of the blocks that shared a tile.
#pragma once

#include "tile.cuh"

namespace jc::gemm {

// Each block leaves its sums in global memory. The last to do so gets true, and their total in
// `acc`. It adds in the order of K, so the result does not depend on which block that is.
template <class C>
INLINE bool join_splits(const Params& params, const WorkTile& work, Accumulators<C>& acc) {
  constexpr int part_fours = C::part_acc / 4, fours = C::parts * part_fours;
  const auto place = [&](int slot, int four) -> float4& {
    return params.partial_sums[(slot * fours + four) * consumer_threads + threadIdx.x];
  };
  const auto has_tokens = [&](int four) {
    return work.first_row + token_of<C>(four % part_fours * 4) < work.stop_row;
  };
  float* own = flat<C>(acc);
#pragma unroll
  for (int i = 0; i < fours; ++i)
    if (has_tokens(i))
      place(work.slot, i) = {own[4 * i], own[4 * i + 1], own[4 * i + 2], own[4 * i + 3]};

  const int tile = small_quotient(work.slot, work.splits);
  ConsumerBarrier::sync();
  const bool last = threadIdx.x == 0 && arrive_last(params.counters + 1 + tile, work.splits);
  if (!ConsumerBarrier::sync_any(last)) return false;

  // A batch's loads are in flight together.
  constexpr int batch = clamp(32 / fours, 1, 8);
#pragma unroll
  for (float& sum : flat<C>(acc)) sum = 0;
#pragma unroll 1
  for (int first = 0; first < work.splits; first += batch) {
    float4 sums[batch][fours];
#pragma unroll
    for (int s = 0; s < batch; ++s)
#pragma unroll
      for (int i = 0; i < fours; ++i) {
        const bool exists = first + s < work.splits && has_tokens(i);
        sums[s][i] = exists ? __ldcg(&place(tile * work.splits + first + s, i)) : float4{};
      }
#pragma unroll
    for (const auto& of_split : sums)
#pragma unroll
      for (int i = 0; i < fours; ++i) {
        own[4 * i] += of_split[i].x;
        own[4 * i + 1] += of_split[i].y;
        own[4 * i + 2] += of_split[i].z;
        own[4 * i + 3] += of_split[i].w;
      }
  }
  return true;
}

}  // namespace jc::gemm
