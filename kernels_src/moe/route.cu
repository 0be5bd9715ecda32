// Chooses each token's experts from the router's logits.
//
// A warp has one token, and lane l holds experts l, l + 32, and so on. Each of top_k rounds takes
// the best expert that is left, by two integer reductions: one for its key and one for its index.
#include "../common/numeric.cuh"
#include "../common/sync.cuh"

namespace jc::route {

constexpr int warps = 4, threads = warps * warp_size;

struct Params {
  const void* logits;
  const float* bias;
  float* weights;
  int* experts;
  i64 logits_stride;
  Scale scale;
  Divisor group_size;
  int tokens, expert_count, top_k;
  int groups, top_groups;  // equal where all experts may be chosen
  int sigmoid, renormalize;
};

// An integer that is ordered as its float is. NaN is the greatest, as in torch.topk.
using Key = u32;
constexpr Key excluded = 0;  // below the key of minus infinity

INLINE Key key_of(float x) {
  const int bits = __float_as_int(x + 0.0f);  // the sum makes -0 into 0, and any NaN positive
  return bits ^ (bits >> 31 | 0x80000000);
}

INLINE float value_of(Key key) { return __int_as_float(key ^ (int(~key) >> 31 | 0x80000000)); }

// The lowest `index` among the lanes that have the greatest key.
INLINE u32 index_of_best(Key key, u32 index) {
  return __reduce_min_sync(whole_warp, key == __reduce_max_sync(whole_warp, key) ? index : ~0u);
}

INLINE int expert_at(int slot) { return slot * warp_size + lane_id(); }

// A value for each of a token's experts, in shared memory. The padding keeps the lanes that scan
// different groups in different banks.
template <class T, int PerLane>
struct ByExpert {
  T rows[PerLane][warp_size + 4];

  INLINE T& operator[](u32 expert) { return rows[expert / warp_size][expert % warp_size]; }
};

template <class T>
INLINE float load_logit(const T* logit) {
  if constexpr (same_type<T, float>) return *logit;
  else return unpack<T>(*reinterpret_cast<const u16*>(logit)).x;
}

template <int PerLane>
INLINE void softmax(float (&values)[PerLane]) {
  float largest = minus_infinity(), sum = 0;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, value);
  largest = value_of(__reduce_max_sync(whole_warp, key_of(largest)));
#pragma unroll
  for (float& value : values) sum += value = expf(value - largest);
  const float reciprocal = __fdividef(1, sum_of_lanes<1, warp_size>(sum));
#pragma unroll
  for (float& value : values) value *= reciprocal;
}

// Returns a bit for each of the best groups. Neighbouring lanes share the scan of one group.
template <int PerLane>
INLINE u32 best_groups(const Params& params, ByExpert<Key, PerLane>& keys) {
  const int lane_shift = __clz(params.groups - 1) - __clz(warp_size - 1), lanes = 1 << lane_shift;
  const int group = lane_id() >> lane_shift, size = params.group_size.value;
  Key first = excluded, second = excluded;
  const auto include = [&](Key key) {
    second = max(second, min(first, key));
    first = max(first, key);
  };
  if (group < params.groups)
    for (int member = lane_id() & lanes - 1; member < size; member += lanes)
      include(keys[group * size + member]);
  for (int distance = 1; distance < lanes; distance *= 2) {
    const Key their_second = __shfl_xor_sync(whole_warp, second, distance);
    include(__shfl_xor_sync(whole_warp, first, distance));
    include(their_second);
  }

  Key key = params.bias ? key_of(value_of(first) + value_of(second)) : first;
  if (group >= params.groups) key = excluded;
  u32 chosen = 0;
  for (int round = 0; round < params.top_groups; ++round) {
    const u32 best = index_of_best(key, group);
    chosen |= 1u << best;
    if (best == group) key = excluded;
  }
  return chosen;
}

// Returns the k-th best expert in lane k.
template <int PerLane>
INLINE int best_experts(Key (&keys)[PerLane], int top_k) {
  int chosen = 0;
  for (int round = 0; round < top_k; ++round) {
    Key key = keys[0];
    int expert = expert_at(0);
#pragma unroll
    for (int slot = 1; slot < PerLane; ++slot) {
      if (keys[slot] > key) expert = expert_at(slot);
      key = max(key, keys[slot]);
    }
    const int best = index_of_best(key, expert);
    if (lane_id() == round) chosen = best;
#pragma unroll
    for (int slot = 0; slot < PerLane; ++slot)
      if (expert_at(slot) == best) keys[slot] = excluded;
  }
  return chosen;
}

template <class T, int PerLane>
__global__ void __launch_bounds__(threads) route(const __grid_constant__ Params params) {
  __shared__ ByExpert<float, PerLane> all_scores[warps];
  __shared__ ByExpert<Key, PerLane> all_keys[warps];
  const int warp = warp_id();
  const i64 token = i64(blockIdx.x) * warps + warp;
  const T* row = static_cast<const T*>(params.logits) + token * params.logits_stride;

  wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= params.tokens) return;

  float logits[PerLane], biases[PerLane], scores[PerLane];
#pragma unroll
  for (int slot = 0; slot < PerLane; ++slot) {
    const int expert = expert_at(slot);
    const bool exists = expert < params.expert_count;
    scores[slot] = logits[slot] = exists ? load_logit(row + expert) : minus_infinity();
    biases[slot] = exists && params.bias ? params.bias[expert] : 0;
  }
  const float scale = params.scale.get();

  if (params.sigmoid) {
#pragma unroll
    for (float& score : scores) score = __fdividef(1, 1 + expf(-score));
  } else {
    softmax(scores);
  }

  // With no bias the logits give the order, since they still differ where scores round to 0 or 1.
  Key keys[PerLane];
#pragma unroll
  for (int slot = 0; slot < PerLane; ++slot) {
    const int expert = expert_at(slot);
    const Key key = key_of(params.bias ? scores[slot] + biases[slot] : logits[slot]);
    all_keys[warp][expert] = keys[slot] = expert < params.expert_count ? key : excluded;
    all_scores[warp][expert] = scores[slot];
  }
  __syncwarp();

  if (params.top_groups < params.groups) {
    const u32 groups = best_groups(params, all_keys[warp]);
#pragma unroll
    for (int slot = 0; slot < PerLane; ++slot) {
      const u32 group = params.group_size.quotient(expert_at(slot));
      if (!(groups >> group % warp_size & 1)) keys[slot] = excluded;
    }
  }

  const int expert = best_experts(keys, params.top_k);
  const bool has_result = lane_id() < params.top_k;
  float weight = has_result ? all_scores[warp][expert] : 0;
  if (params.renormalize) {
    const float sum = sum_of_lanes<1, warp_size>(weight);
    if (sum != 0) weight /= sum;
  }
  if (has_result) {
    params.weights[token * params.top_k + lane_id()] = weight * scale;
    params.experts[token * params.top_k + lane_id()] = expert;
  }
}

}  // namespace jc::route
