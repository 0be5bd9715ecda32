// The online softmax of a consumer thread's two rows, and the epilogue that stores them.
#pragma once

#include "logits.cuh"
#include "output.cuh"

namespace jc::prefill {

template <class C>
using Accumulators = float[C::V::channels / 2];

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
    bool changes = !C::exact_maxima;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      maxima[r] = shifted_logit(fmaxf(largest[r][0], largest[r][1]), scale);
      offsets[r] = softmax[r].max;
      changes |= maxima[r] > softmax[r].max | may_be_large(r);
    }
    Rescale rescale{!C::exact_maxima || __any_sync(whole_warp, changes), {1, 1}};
    if (rescale.needed) {
      const bool large = may_become_large(0, maxima[0]) | may_become_large(1, maxima[1]);
      const bool any_large = __any_sync(whole_warp, large);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        rescale.factors[r] = softmax[r].raise(max_of_lanes<1, 4>(maxima[r]));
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
    float sums[] = {softmax[0].sum, softmax[1].sum};
    exponentiate(x, scale, offsets, weights, sums);
    softmax[0].sum = sums[0];
    softmax[1].sum = sums[1];
  }

  // The same under the maxima as they stand, which spares the search for new ones. Any maximum
  // gives the right result unless the weights overflow. If they might have, it returns false.
  INLINE bool try_to_weigh(const float (&x)[count], float scale, Weights<C>& weights) {
    float sums[2] = {};
    exponentiate(x, scale, {softmax[0].max, softmax[1].max}, weights, sums);
    const bool fails = fmaxf(sums[0], sums[1]) > max_tile_sum | is_large(0) | is_large(1);
    if (__any_sync(whole_warp, fails)) return false;
    softmax[0].sum += sums[0];
    softmax[1].sum += sums[1];
    return true;
  }

  INLINE void store(const Params& params, const WorkTile& work, const Accumulators<C>& acc) const {
    const float scale = C::block_scales ? work.out_scale * unit : work.out_scale;
    if (uniform(work.parts) > 1) {
      for_each_row(params, work, [&](const Row& row) {
        auto* partials = static_cast<PartialRow<C>*>(params.partials) + work.first_partial;
        if (row.exists)
          store_partial(partials[(row.query * params.heads + row.head) * work.parts], row, acc, scale);
      });
    } else {
      for_each_row(params, work, [&](const Row& row) {
        const OutputRow<C> out{params, work.q.row, work.q.start + row.query, row.head};
        store_output(out.address(), row, acc, scale * out.normaliser(row.softmax));
        if (C::stats && row.exists && fragment_column() == 0) out.store_statistics(row.softmax);
      });
    }
  }

 private:
  struct Row {
    int half, query, head;
    bool exists, padding;  // a row of padding exists, and gets zeros
    OnlineSoftmax softmax;
  };

  template <class Visit>
  INLINE void for_each_row(const Params& params, const WorkTile& work, Visit visit) const {
    Row rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const TileRow<C> place(params, own_row() + 8 * r);
      const int query = work.first_query + place.query;
      const bool padding = query >= work.q.length;
      const OnlineSoftmax total{softmax[r].max, sum_of_lanes<1, 4>(softmax[r].sum)};
      rows[r] = {r, query, work.head + place.head, own_row() + 8 * r < work.rows, padding,
                 padding ? OnlineSoftmax::empty() : total};
    }
    visit(rows[0]);
    visit(rows[1]);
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

  static INLINE void store_partial(PartialRow<C>& partial, const Row& row,
                                   const Accumulators<C>& acc, float factor) {
#pragma unroll
    for (int first = 0; first < C::V::channels; first += 16) {
      const auto own = [&](int i) {
        return row.padding ? 0 : acc[first / 2 + 2 * row.half + i] * factor;
      };
      float* values = partial.values + first;
      if constexpr (C::fp8_weights) {
        reinterpret_cast<float4*>(values)[lane_id() % 4] = {own(0), own(4), own(1), own(5)};
      } else {
        reinterpret_cast<float2*>(values)[lane_id() % 4] = {own(0), own(1)};
        reinterpret_cast<float2*>(values + 8)[lane_id() % 4] = {own(4), own(5)};
      }
    }
    if (fragment_column() == 0) partial.softmax = row.softmax;
  }

  // Of each 16 channels a lane stores four neighbours, so that a row's lanes fill a sector. With
  // e4m3 weights, transposing V has put them in order. Otherwise pairs of lanes trade two.
  static INLINE void store_output(typename C::Output* out, const Row& row,
                                  const Accumulators<C>& acc, float factor) {
    using Two = Pair<typename C::Output>;
    using Four = jc::Four<typename C::Output>;
    const int lane = lane_id() % 4;
    const int channel = C::fp8_weights ? 4 * lane : lane % 2 * 8 + lane / 2 * 4;
    Four fours[C::V::channels / 16];
#pragma unroll
    for (int i = 0; i < C::V::channels / 16; ++i) {
      const auto two = [&](int a, int b) -> Two {
        const float* own = &acc[8 * i + 2 * row.half];
        return pack<typename C::Output>(own[a] * factor, own[b] * factor);
      };
      if (PLAIN_STORE && !C::fp8_weights) {
        fours[i] = {two(0, 1), two(4, 5)};
      } else if constexpr (C::fp8_weights) {
        fours[i] = {two(0, 4), two(1, 5)};
      } else {
        const Two early = two(0, 1), late = two(4, 5);
        const Two traded = __shfl_xor_sync(whole_warp, lane % 2 ? early : late, 1);
        fours[i] = lane % 2 ? Four{traded, late} : Four{early, traded};
      }
    }
    const auto store = [&](auto four_of) {
#pragma unroll
      for (int i = 0; i < C::V::channels / 16; ++i)
        if (PLAIN_STORE && !C::fp8_weights) {
          auto [a, b] = four_of(i);
          reinterpret_cast<Two*>(out + 2 * lane)[8 * i] = a;
          reinterpret_cast<Two*>(out + 2 * lane)[8 * i + 4] = b;
        } else if (16 * i + 16 <= C::value_dim || 16 * i + channel < C::value_dim)
          reinterpret_cast<Four*>(out + channel)[4 * i] = four_of(i);
    };
    if (row.exists) store([&](int i) { return fours[i]; });
    if (row.exists && row.padding) store([](int) { return Four{}; });
  }

  // The maxima are the rows'. The sums are this lane's part, until `store` adds them up.
  OnlineSoftmax softmax[2] = {OnlineSoftmax::empty(), OnlineSoftmax::empty()};
  float offsets[2];  // what `weigh` subtracts: the maxima, unless they are large
  float unit = 0;
};

}  // namespace jc::prefill
