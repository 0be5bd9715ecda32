// Where a row's results go: to the output, or to the scratch if its keys are split.
#pragma once

#include "../split_kv.cuh"
#include "config.cuh"

namespace jc::prefill {

template <class C>
using PartialRow = Partial<C::V::channels>;

// One head of one query.
template <class C>
struct OutputRow {
  const Params& params;
  int batch_row, token, head;

  INLINE typename C::Output* address() const {
    const auto& strides = params.out_strides;
    return static_cast<typename C::Output*>(params.out) + batch_row * strides.row +
           token * strides.token + head * strides.head;
  }

  INLINE float normaliser(OnlineSoftmax softmax) const {
    return C::sinks ? softmax.normaliser(params.sinks[head]) : softmax.normaliser();
  }

  INLINE void store_statistics(OnlineSoftmax softmax) const {
    const i64 index = (i64(batch_row) * params.q.max_tokens + token) * params.heads + head;
    const float2 stats = OnlineSoftmax{softmax.max + C::weight_shift,
                                       softmax.sum * exp2f(-C::weight_shift)}.statistics();
    if (params.stats_as_lse) params.stats[index] = stats.x + __logf(stats.y);
    else reinterpret_cast<float2*>(params.stats)[index] = stats;
  }
};

}  // namespace jc::prefill
