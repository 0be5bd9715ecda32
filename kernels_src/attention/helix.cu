// Joins the attention results of ranks that each saw a part of the history.
//
// A thread has 8 channels of one head and reads `batch` ranks at once, so that it waits for memory
// once. With more ranks, up to 8 lanes of a warp divide them.
#include "../common/numeric.cuh"
#include "../common/sync.cuh"

namespace jc::helix {

constexpr int threads = 128;

struct Params {
  const u16* outputs;
  const float* stats;
  const float* sinks;
  u16* out;
  float2* out_stats;
  Scale scale;

  struct Strides {
    i64 rank, token, head;
  } output_strides, stats_strides, out_strides;
  u32 ranks, tokens, heads, pieces;  // a piece is 8 channels
  u32 lane_shift;                    // log2 of the lanes that divide the ranks
};

// A butterfly reduction over the lanes that divide the ranks, which lie `stride` apart.
template <class Join>
INLINE void across_lanes(int stride, Join join) {
  for (; stride < warp_size; stride *= 2)
    join([&](float mine) { return __shfl_xor_sync(whole_warp, mine, stride); });
}

template <class T, int batch>
__global__ void __launch_bounds__(threads) merge(const __grid_constant__ Params params) {
  const u32 lanes = 1 << params.lane_shift, stride = warp_size >> params.lane_shift;
  const u32 first_rank = lane_id() / stride, warp = blockIdx.x * (threads / warp_size) + warp_id();
  const u32 all = params.tokens * params.heads * params.pieces;
  const u32 wanted = warp * stride + lane_id() % stride, index = min(wanted, all - 1);
  const u32 row = index / params.pieces, channel = index % params.pieces * 8;
  const u32 token = row / params.heads, head = row % params.heads;

  const auto offset = [&](Params::Strides strides, u32 rank) {
    return rank * strides.rank + token * strides.token + head * strides.head;
  };
  const auto stats_of = [&](u32 rank) {
    const float* at = params.stats + offset(params.stats_strides, rank);
    return rank < params.ranks ? *reinterpret_cast<const float2*>(at) : float2{};
  };
  uint4 values[batch];
  float2 stats[batch];
  const auto load_batch = [&](u32 first) {
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const u32 rank = first + i * lanes;
      const u16* at = params.outputs + offset(params.output_strides, rank) + channel;
      stats[i] = stats_of(rank);
      values[i] = rank < params.ranks ? __ldcs(reinterpret_cast<const uint4*>(at)) : uint4{};
    }
  };

  wait_for_previous_kernel();
  let_next_kernel_start();
  load_batch(first_rank);
  const float scale = params.scale.get();
  const float sink = params.sinks ? params.sinks[head] : minus_infinity();

  float largest = minus_infinity();
  const auto raise = [&](float2 s) { largest = s.y == 0 ? largest : fmaxf(largest, s.x); };
#pragma unroll
  for (const float2 s : stats) raise(s);
  for (u32 rank = first_rank + batch * lanes; rank < params.ranks; rank += lanes)
    raise(stats_of(rank));
  across_lanes(stride, [&](auto others) { largest = fmaxf(largest, others(largest)); });

  float total = 0;
  Eight sums{};
  for (u32 first = first_rank;;) {
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const auto [max, sum] = stats[i];
      const bool counts = sum != 0 && max != minus_infinity();
      const float weight = counts ? sum * fast_exp2((max - largest) * log2_e) : 0;
      if (weight == 0) continue;  // its values may be NaN
      total += weight;
      const Eight value = unpack_eight<T>(values[i]);
#pragma unroll
      for (int c = 0; c < 8; ++c) sums.at[c] += weight * value.at[c];
    }
    if ((first += batch * lanes) >= params.ranks) break;
    load_batch(first);
  }
  across_lanes(stride, [&](auto others) {
    total += others(total);
#pragma unroll
    for (float& sum : sums.at) sum += others(sum);
  });
  if (first_rank != 0 || wanted >= all) return;

  const float f = total == 0 ? 0 : __fdividef(scale, total + fast_exp2((sink - largest) * log2_e));
#pragma unroll
  for (float& sum : sums.at) sum *= f;
  store_eight(reinterpret_cast<T*>(params.out + offset(params.out_strides, 0) + channel), sums);
  if (params.out_stats && channel == 0) params.out_stats[row] = {largest, total};
}

}  // namespace jc::helix
