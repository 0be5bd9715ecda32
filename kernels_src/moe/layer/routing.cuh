// A layer's routing. A pair is a token with one of its experts: pair p belongs to token p / top_k.
#pragma once

#include "../../common/numeric.cuh"

namespace jc::moe {

struct Routing {
  const void* experts;    // int32 or int64, for each pair
  const void* weights;    // float32, or of the tokens' type
  const int* expert_map;  // may be null
  int* row_of_pair;       // its place when sorted by expert; -1 for one that adds nothing
  int pairs, top_k;
  int all_experts, local_experts;
  int experts_are_64_bit, weights_are_float32;

  // -1 for an expert that does not exist.
  INLINE int expert_of(int pair) const {
    const i64 expert = experts_are_64_bit ? static_cast<const i64*>(experts)[pair]
                                          : static_cast<const int*>(experts)[pair];
    return u64(expert) < all_experts ? expert : -1;
  }

  // -1 for an expert that is not here.
  INLINE int local_index(int expert) const {
    const int index = expert_map && expert >= 0 ? expert_map[expert] : expert;
    return u32(index) < local_experts ? index : -1;
  }

  template <class T>
  INLINE float weight_of(int pair) const {
    if (weights_are_float32) return static_cast<const float*>(weights)[pair];
    return unpack<T>(static_cast<const u16*>(weights)[pair]).x;
  }
};

}  // namespace jc::moe
