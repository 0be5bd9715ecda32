// The online softmax of a consumer thread's two rows.
#pragma once

#include "config.cuh"

namespace jc::prefill {

template <class C>
using Weights = Fragment16x16[C::value_steps];

template <class C>
class RowSoftmax {
  static constexpr int count = C::tile_kv / 2;

  // Below this a maximum's rounding error is at most 1/8, which the weights' types have room for.
  static constexpr float large_logit = 0x1p22f;
  // What a lane's weights of one tile may add up to, under a maximum that is out of date.
  static constexpr float max_tile_sum = 0x1p12f;

 public:
  struct Rescale {
    bool needed;
    float factors[2];
  };

  RowSoftmax() = default;

  // An unused row starts with a maximum far above its logits, so that all of its weights are zero.
  INLINE explicit RowSoftmax(const bool (&used)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) softmax[r].max = used[r] ? lowest_float : large_logit / 2;
  }

  // Brings the maxima up to date with the logits, `x` times `scale`. Returns how to rescale the
  // output accumulators.
  INLINE Rescale raise_maxima(float (&x)[count], float scale, TileScales scales) {
    float largest[2][2] = {{x[0], x[1]}, {x[2], x[3]}};
#pragma unroll
    for (int i = 4; i < count; ++i)
      largest[row_half_of(i)][i % 2] = fmaxf(largest[row_half_of(i)][i % 2], x[i]);
    float maxima[2];
    bool changes = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      maxima[r] = shifted_logit(fmaxf(largest[r][0], largest[r][1]), scale);
      offsets[r] = softmax[r].max;
      changes |= maxima[r] > softmax[r].max | may_be_large(r);
    }
    // With e4m3 weights the rescaling is free, and a vote would cost more than it saves.
    const bool votes = C::exact_maxima && !C::fp8_weights;
    Rescale rescale{!votes || __any_sync(whole_warp, changes), {1, 1}};
    if (rescale.needed) {
      const bool large = may_become_large(0, maxima[0]) | may_become_large(1, maxima[1]);
      const bool any_large = __any_sync(whole_warp, large);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float maximum = max_of_lanes<1, 4>(maxima[r]);
        rescale.factors[r] = softmax[r].raise(keeps_maximum[r] ? lowest_float : maximum);
        offsets[r] = softmax[r].max;
      }
      if (any_large) subtract_large(x, scale);
    }
    if constexpr (!C::block_scales) return rescale;
    unit = scales.unit;
    return {true, {rescale.factors[0] * scales.change, rescale.factors[1] * scales.change}};
  }

  // Turns the logits into weights, after `raise_maxima`.
  INLINE void weigh(const float (&x)[count], float scale, Weights<C>& weights) {
    float sums[2] = {};
    exponentiate(x, scale, offsets, weights, sums);
    add(sums);
  }

  // The same under the maxima as they stand, which spares the search for new ones. Any maximum
  // gives the right result unless the weights overflow. If they might have, it returns false.
  INLINE bool try_to_weigh(const float (&x)[count], float scale, Weights<C>& weights) {
    float sums[2] = {};
    exponentiate(x, scale, {softmax[0].max, softmax[1].max}, weights, sums);
    const auto fails = [&](int r) { return sums[r] > max_tile_sum | is_large(r); };
    if (!__any_sync(whole_warp, fails(0) | fails(1))) {
      add(sums);
      return true;
    }
    // Only the rows that failed are raised, so that no row's rounding depends on its neighbours.
#pragma unroll
    for (int r = 0; r < 2; ++r)
      keeps_maximum[r] = !(__ballot_sync(whole_warp, fails(r)) >> lane_id() / 4 * 4 & 0xf);
    return false;
  }

  // Replaces this lane's part of the sums. The compiler then drops those that `weigh` makes.
  INLINE void set_sums(const float (&sums)[2]) {
    softmax[0].sum = sums[0];
    softmax[1].sum = sums[1];
  }

  // The row's four lanes call this together.
  INLINE OnlineSoftmax total(int r) const {
    return {softmax[r].max, sum_of_lanes<1, 4>(softmax[r].sum)};
  }

  INLINE float value_unit() const { return unit; }

 private:
  INLINE void add(const float (&sums)[2]) {
    softmax[0].sum += sums[0];
    softmax[1].sum += sums[1];
  }

  static INLINE float shifted_logit(float x, float scale) {
    return C::fp8_weights ? fmaf(x, scale, -C::weight_shift) : __fmul_rn(x, scale);
  }

  static INLINE void exponentiate(const float (&x)[count], float scale, const float (&offsets)[2],
                                  Weights<C>& weights, float (&sums)[2]) {
    constexpr int each = count / C::value_steps;
#pragma unroll
    for (int s = 0; s < C::value_steps; ++s) {
      float w[each];
#pragma unroll
      for (int i = 0; i < each; ++i) {
        w[i] = fast_exp2(fmaf(x[s * each + i], scale, -offsets[row_half_of(i)]));
        sums[row_half_of(i)] += w[i];
      }
      const auto two = [&](int i) -> u32 { return pack<typename C::V::Operand>(w[i], w[i + 1]); };
      const auto four = [&](int i) { return two(i) | two(i + 4) << 16; };
      if constexpr (C::fp8_weights) weights[s] = {four(0), four(2), four(8), four(10)};
      else weights[s] = {two(0), two(2), two(4), two(6)};
    }
  }

  // The first is one instruction, and also holds for a row that has seen no key yet.
  INLINE bool may_be_large(int r) const { return fabsf(softmax[r].max) >= large_logit; }
  INLINE bool is_large(int r) const { return may_be_large(r) && softmax[r].max != lowest_float; }

  // True in some lane of a row whose next maximum is large. It need not wait for that maximum.
  INLINE bool may_become_large(int r, float lane_maximum) const {
    const float own = fmaxf(softmax[r].max, lane_maximum);
    return fabsf(own) >= large_logit && own != lowest_float;
  }

  // The exponent's fused multiply-add subtracts a rounded maximum from an exact product. For large
  // logits that rounding error alone would overflow the weights. So in such rows each logit is
  // rounded as the maximum was, and the maximum is subtracted here.
  INLINE void subtract_large(float (&x)[count], float scale) {
    const float inverse = __fdividef(1, scale);
#pragma unroll
    for (int i = 0; i < count; ++i)
      if (const int r = row_half_of(i); is_large(r))
        x[i] = (shifted_logit(x[i], scale) - softmax[r].max) * inverse;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      if (is_large(r)) offsets[r] = -C::weight_shift;
  }

  // The maxima are the rows'. The sums are this lane's part, until `total` adds them up.
  OnlineSoftmax softmax[2] = {OnlineSoftmax::empty(), OnlineSoftmax::empty()};
  float offsets[2];  // what `weigh` subtracts: the maxima, unless they are large
  bool keeps_maximum[2] = {};
  float unit = 0;    // of the output accumulators, where V has block scales
};

}  // namespace jc::prefill
