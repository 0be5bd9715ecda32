// The online softmax of a consumer thread's two rows, and the epilogue that stores them.
#pragma once

#include "logits.cuh"
#include "output.cuh"

namespace jc::prefill {

template <class C>
using Accumulators = float[C::V::channels / 2];

template <class C>
class RowSoftmax {
  static constexpr int count = C::tile_kv / 2;

  // Unless the true maximum is needed, weights may grow to 2^6 before the output is rescaled.
  static constexpr float rescale_threshold = C::fp8_weights || C::stats ? 0 : 6;
  // Below this a maximum's rounding error is at most 1/8, which the weights' types have room for.
  static constexpr float large_logit = 0x1p22f;

 public:
  struct Rescale {
    bool needed;
    float factors[2];
  };

  // Turns `x` times `scale` into weights. Returns how to rescale the output accumulators.
  INLINE Rescale exponentiate(float (&x)[count], float scale, TileScales scales) {
    float largest[2][2] = {{x[0], x[1]}, {x[2], x[3]}};
#pragma unroll
    for (int i = 4; i < count; ++i)
      largest[row_half_of(i)][i % 2] = fmaxf(largest[row_half_of(i)][i % 2], x[i]);
    float maxima[2];
#pragma unroll
    for (int r = 0; r < 2; ++r)
      maxima[r] = shifted_logit(fmaxf(largest[r][0], largest[r][1]), scale);

    const auto grows = [&](int r) { return maxima[r] > softmax[r].max + rescale_threshold; };
    const bool rare = grows(0) | grows(1) | may_be_large(0) | may_be_large(1);
    Rescale rescale{bool(__any_sync(whole_warp, rare)), {1, 1}};
    float offsets[2] = {softmax[0].max, softmax[1].max};
    if (rescale.needed) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        maxima[r] = max_of_lanes<1, 4>(maxima[r]);
        rescale.factors[r] = softmax[r].raise(grows(r) ? maxima[r] : lowest_float);
        offsets[r] = softmax[r].max;
      }
      if (__any_sync(whole_warp, is_large(0) | is_large(1))) subtract_large(x, scale, offsets);
    }
#pragma unroll
    for (int i = 0; i < count; ++i) {
      x[i] = fast_exp2(fmaf(x[i], scale, -offsets[row_half_of(i)]));
      softmax[row_half_of(i)].sum += x[i];
    }
    if constexpr (!C::block_scales) return rescale;
    unit = scales.unit;
    return {true, {rescale.factors[0] * scales.change, rescale.factors[1] * scales.change}};
  }

  INLINE void store(const Params& params, const WorkTile& work, const Accumulators<C>& acc) {
    const float scale = C::block_scales ? work.out_scale * unit : work.out_scale;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      OnlineSoftmax total = softmax[r];
      total.sum = sum_of_lanes<1, 4>(total.sum);
      const TileRow<C> row(params, own_row() + 8 * r);
      const int query = work.first_query + row.query, head = work.head + row.head;
      const bool exists = query < work.q.extent && row.query < params.tile_queries.value;
      const bool padding = query >= work.q.length;
      if (padding) total = OnlineSoftmax::empty();
      if (!__any_sync(whole_warp, exists)) continue;

      if (work.parts > 1) {
        auto* partials = static_cast<PartialRow<C>*>(params.partials) + work.first_partial;
        auto& partial = partials[(query * params.heads + head) * work.parts];
        if (exists) store_partial(partial, total, padding, acc, r, scale);
        continue;
      }
      const OutputRow<C> out{params, work.q.row, work.q.start + query, head};
      store_row(out.address(), exists, padding, acc, r, scale * out.normaliser(total));
      if (C::stats && exists && fragment_column() == 0) out.store_statistics(total);
    }
  }

 private:
  static INLINE float shifted_logit(float x, float scale) {
    return C::fp8_weights ? fmaf(x, scale, -C::weight_shift) : __fmul_rn(x, scale);
  }

  // The first is one instruction, and also holds for a row that has seen no key yet.
  INLINE bool may_be_large(int r) const { return fabsf(softmax[r].max) >= large_logit; }
  INLINE bool is_large(int r) const { return may_be_large(r) && softmax[r].max != lowest_float; }

  // The exponent's fused multiply-add subtracts a rounded maximum from an exact product. For large
  // logits that rounding error alone would overflow the weights. So in such rows each logit is
  // rounded as the maximum was, and the maximum is subtracted here.
  INLINE void subtract_large(float (&x)[count], float scale, float (&offsets)[2]) const {
    const float inverse = __fdividef(1, scale);
#pragma unroll
    for (int i = 0; i < count; ++i)
      if (const int r = row_half_of(i); is_large(r))
        x[i] = (shifted_logit(x[i], scale) - softmax[r].max) * inverse;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      if (is_large(r)) offsets[r] = -C::weight_shift;
  }

  static INLINE void store_partial(PartialRow<C>& partial, OnlineSoftmax softmax, bool padding,
                                   const Accumulators<C>& acc, int r, float f) {
#pragma unroll
    for (int first = 0; first < C::V::channels; first += 16) {
      const auto own = [&](int i) { return padding ? 0 : acc[first / 2 + 2 * r + i] * f; };
      float* values = partial.values + first;
      if constexpr (C::fp8_weights) {
        reinterpret_cast<float4*>(values)[lane_id() % 4] = {own(0), own(4), own(1), own(5)};
      } else {
        reinterpret_cast<float2*>(values)[lane_id() % 4] = {own(0), own(1)};
        reinterpret_cast<float2*>(values + 8)[lane_id() % 4] = {own(4), own(5)};
      }
    }
    if (fragment_column() == 0) partial.softmax = softmax;
  }

  // Of each 16 channels a lane stores four neighbours, so that a row's lanes fill a sector.
  static INLINE void store_row(typename C::Output* out, bool exists, bool padding,
                               const Accumulators<C>& acc, int r, float f) {
    using Two = Pair<typename C::Output>;
    using Four = jc::Four<typename C::Output>;
    const int lane = lane_id() % 4;
#pragma unroll
    for (int first = 0; first < C::V::channels; first += 16) {
      const auto two = [&](int a, int b) -> Two {
        const float* own = &acc[first / 2 + 2 * r];
        return padding ? 0 : pack<typename C::Output>(own[a] * f, own[b] * f);
      };
      Four four{two(0, 4), two(1, 5)};  // with e4m3 weights, transposing V has put them in order
      int channel = first + 4 * lane;
      if constexpr (!C::fp8_weights) {
        const Two early = two(0, 1), late = two(4, 5);
        const Two traded = __shfl_xor_sync(whole_warp, lane % 2 ? early : late, 1);
        four = lane % 2 ? Four{traded, late} : Four{early, traded};
        channel = first + lane % 2 * 8 + lane / 2 * 4;
      }
      if (exists && (first + 16 <= C::value_dim || channel < C::value_dim))
        *reinterpret_cast<Four*>(out + channel) = four;
    }
  }

  // The maxima are the rows'. The sums are this lane's part, until `store` adds them up.
  OnlineSoftmax softmax[2] = {OnlineSoftmax::empty(), OnlineSoftmax::empty()};
  float unit = 0;
};

}  // namespace jc::prefill
