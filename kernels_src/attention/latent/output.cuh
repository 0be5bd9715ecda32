// What becomes of a finished row's softmax.
#pragma once

#include "config.cuh"

namespace jc::latent {

INLINE void store_statistics(const Params& params, int row, OnlineSoftmax softmax) {
#ifndef TRACE
  if (!params.stats) return;
  const float2 both = softmax.statistics();
  if (params.stats_as_lse) params.stats[row] = both.x + __logf(both.y);
  else reinterpret_cast<float2*>(params.stats)[row] = both;
#endif
}

}  // namespace jc::latent
