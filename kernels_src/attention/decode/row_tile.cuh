// The online softmax and the output accumulators of 8 rows, over the tokens that one warp sees.
#pragma once

#include "operands.cuh"

namespace jc::decode {

// A lane's logits for 16 tokens: tokens `fragment_row()` and 8 later, each for its two rows.
using Logits = float[4];

template <class C>
class RowTile {
  using Operand = typename C::Operand;

 public:
  // A new maximum soon becomes rare, so one vote saves most tiles the shuffles and the rescaling.
  template <int Steps>
  INLINE void update_maxima(const Logits (&logits)[Steps]) {
    float largest[2] = {softmax[0].max, softmax[1].max};
#pragma unroll
    for (const Logits& step : logits)
#pragma unroll
      for (int i = 0; i < 4; ++i) largest[i % 2] = fmaxf(largest[i % 2], step[i]);
    if (!__any_sync(whole_warp, largest[0] > softmax[0].max || largest[1] > softmax[1].max)) return;

#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float factor = softmax[r].raise(max_of_lanes<4, warp_size>(largest[r]));
#pragma unroll
      for (auto& fragment : output) {
        fragment[r] *= factor;
        fragment[2 + r] *= factor;
      }
    }
  }

  // Turns logits into weights, laid out as the MMA's second operand.
  INLINE uint2 exponentiate(const Logits& logits) {
    const auto eight_tokens = [&](int i) {
      return transpose_8x8(pack<Operand>(softmax[0].add(logits[i]), softmax[1].add(logits[i + 1])));
    };
    return {eight_tokens(0), eight_tokens(2)};
  }

  INLINE void accumulate(int fragment, Fragment16x16 values, uint2 weights) {
    mma<Operand>(output[fragment], values, weights);
  }

  INLINE void store(PartialRow<C>* partials) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      PartialRow<C>& partial = partials[fragment_column() + r];
      softmax[r].sum = sum_of_lanes<4, warp_size>(softmax[r].sum);
      if (fragment_row() + C::channel_warp() == 0) partial.softmax = softmax[r];
      float* values = partial.values + C::channel_warp() * C::warp_fragments * 16;
#pragma unroll
      for (int f = 0; f < C::warp_fragments; ++f) {
        values[value_channel<C>(f, 0)] = output[f][r];
        values[value_channel<C>(f, 1)] = output[f][2 + r];
      }
    }
  }

 private:
  // The maxima are the rows'. The sums are this lane's part, until `store` adds them up.
  OnlineSoftmax softmax[2] = {OnlineSoftmax::empty(), OnlineSoftmax::empty()};
  float output[C::warp_fragments][4] = {};
};

}  // namespace jc::decode
