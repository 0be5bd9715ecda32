// Online softmax: a row's running maximum and sum. Logits are in base 2, so times log2(e).
#pragma once

#include "../common/numeric.cuh"

namespace jc {

struct alignas(8) OnlineSoftmax {
  float max, sum;

  // A finite floor keeps exp2(max - max) from being NaN where nothing has been seen.
  static INLINE OnlineSoftmax empty() { return {lowest_float, 0}; }

  // Raises the maximum to at least `logit`. Returns the factor that rescales earlier weights.
  INLINE float raise(float logit) {
    const float raised = fmaxf(max, logit), factor = fast_exp2(max - raised);
    max = raised;
    sum *= factor;
    return factor;
  }

  // Adds a logit to the sum, and returns its weight: exp2 of its distance from the maximum.
  INLINE float add(float logit) {
    const float weight = fast_exp2(logit - max);
    sum += weight;
    return weight;
  }

  // The same for all of the logits behind `other`.
  INLINE float add(OnlineSoftmax other) {
    const float weight = fast_exp2(other.max - max);
    sum += weight * other.sum;
    return weight;
  }

  // What turns a weighted sum into a mean; 0 where there was nothing to attend to.
  INLINE float normaliser() const { return sum == 0 ? 0 : __fdividef(1, sum); }

  // The same beside an attention sink: one more logit, in natural units, that has no value.
  INLINE float normaliser(float sink) const {
    return sum == 0 ? 0 : __fdividef(1, sum + fast_exp2(sink * log2_e - max));
  }

  // The maximum in natural units, and the sum.
  INLINE float2 statistics() const { return {sum == 0 ? minus_infinity() : max * ln_2, sum}; }
};

}  // namespace jc
