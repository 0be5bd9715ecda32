// One consumer warp's attention: 8 query heads over its part of each tile.
//
// Tokens lie on the MMA's M side and heads on its N side: S' = K Q' and O' = V' P'. A lane holds
// two heads of every result, `fragment_column()` and the next.
#pragma once

#include "../common/mma.cuh"
#include "config.cuh"

namespace jc::decode {

template <class C>
class WarpAttention {
  using Tile = typename C::Tile;
  using Operand = typename C::Operand;
  static constexpr int steps = C::warp_tokens / 16;
  using Scores = float[steps][4];

 public:
  // `query` is the row of head `fragment_row()`, or null where there is no such head.
  INLINE WarpAttention(const u16* query, float scale) {
    load_query(query);
    logit_scale[0] = logit_scale[1] = scale * log2_e;
    if constexpr (!same_type<Operand, typename C::Activation>) convert_query();
  }

  // Takes in this warp's rows, from `first`, of which `valid` hold tokens (it may be out of range).
  INLINE void attend(const Tile& k, const Tile& v, int first, int valid) {
    Scores scores;
    const int row = first + lane_id() % 16, byte = lane_id() / 16 * 16;
#pragma unroll
    for (int step = 0; step < steps; ++step)
      score(scores[step], k, row + 16 * step, byte, valid - 16 * step);
    raise_maxima(scores);
#pragma unroll
    for (int step = 0; step < steps; ++step)
      accumulate(weigh(scores[step]), v, row + 16 * step, byte, valid - 16 * step);
  }

  // Writes the results of the 8 heads.
  INLINE void store(Partial<C>* partials) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Partial<C>& partial = partials[fragment_column() + h];
#pragma unroll
      for (int lanes = 4; lanes < warp_size; lanes *= 2)
        softmax[h].sum += __shfl_xor_sync(whole_warp, softmax[h].sum, lanes);
      if (fragment_row() == 0) partial.softmax = softmax[h];
#pragma unroll
      for (int f = 0; f < C::fragments; ++f) {
        partial.values[16 * f + value_channel(0)] = output[f][h];
        partial.values[16 * f + value_channel(1)] = output[f][2 + h];
      }
    }
  }

 private:
  // Of 16 channels in a 16-bit K row, a lane gets 2t, 2t + 1, 2t + 8 and 2t + 9. In an 8-bit row it
  // gets 4t to 4t + 3. A dot product does not mind the order, so Q is read in the same one.
  static INLINE int key_channel(int half) {
    return C::narrow_cache ? 2 * (fragment_column() + half) : fragment_column() + 8 * half;
  }

  // Likewise the transposing load leaves 8-bit V channels in pairs.
  static INLINE int value_channel(int half) {
    return C::narrow_cache ? 2 * fragment_row() + half : fragment_row() + 8 * half;
  }

  INLINE void load_query(const u16* row) {
#pragma unroll
    for (int f = 0; f < C::fragments; ++f) {
      const auto pair = [&](int half) {
        return *reinterpret_cast<const u32*>(row + 16 * f + key_channel(half));
      };
      query[f] = row && 16 * f < C::head_dim ? uint2{pair(0), pair(1)} : uint2{0, 0};
    }
  }

  // bf16 to f16 with no loss: a power of two puts each head's largest value just under 2^15.
  INLINE void convert_query() {
    constexpr u32 exponents = 0x7f807f80;
    u32 largest = 0;
#pragma unroll
    for (const uint2 q : query)
      largest = __vmaxu2(largest, __vmaxu2(q.x & exponents, q.y & exponents));
    largest = max(largest >> 16, largest & 0xffff);
    largest = max(largest, __shfl_xor_sync(whole_warp, largest, 1));
    largest = max(largest, __shfl_xor_sync(whole_warp, largest, 2));
    const int shift = max(int(largest >> 7) - 127 - 14, -126);
    const auto power_of_two = [](int n) { return __int_as_float((127 + n) << 23); };

    const auto convert = [up = power_of_two(-shift)](u32 pair) {
      const float2 q = unpack_bf16(pair);
      return pack<f16>(q.x * up, q.y * up);
    };
#pragma unroll
    for (uint2& q : query) q = {convert(q.x), convert(q.y)};
#pragma unroll
    for (int h = 0; h < 2; ++h)
      logit_scale[h] *= power_of_two(__shfl_sync(whole_warp, shift, 4 * (fragment_column() + h)));
  }

  INLINE void score(float (&scores)[4], const Tile& k, int row, int byte, int valid) const {
    float sums[2][4] = {};  // two chains of dependent MMAs in place of one
#pragma unroll
    for (int span = 0; span < C::spans; ++span) {
      const Fragment16x16 raw = load_fragment(k.address(row, 32 * span + byte));
      if constexpr (C::narrow_cache) {
        const auto widen = [](u32 top, u32 bottom) {
          const uint2 t = widen_e4m3(top), b = widen_e4m3(bottom);
          return Fragment16x16{t.x, b.x, t.y, b.y};
        };
        mma<Operand>(sums[0], widen(raw.x, raw.y), query[2 * span]);
        mma<Operand>(sums[1], widen(raw.z, raw.w), query[2 * span + 1]);
      } else {
        mma<Operand>(sums[span % 2], raw, query[span]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_token = fragment_row() + i / 2 * 8 < valid;
      scores[i] = is_token ? (sums[0][i] + sums[1][i]) * logit_scale[i % 2] : minus_infinity();
    }
  }

  // A new maximum soon becomes rare, so one vote saves most tiles the shuffles and the rescaling.
  INLINE void raise_maxima(const Scores& scores) {
    float largest[2] = {softmax[0].max, softmax[1].max};
#pragma unroll
    for (const auto& step : scores)
#pragma unroll
      for (int i = 0; i < 4; ++i) largest[i % 2] = fmaxf(largest[i % 2], step[i]);
    if (!__any_sync(whole_warp, largest[0] > softmax[0].max || largest[1] > softmax[1].max)) return;

#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int lanes = 4; lanes < warp_size; lanes *= 2)
        largest[h] = fmaxf(largest[h], __shfl_xor_sync(whole_warp, largest[h], lanes));
      const float factor = softmax[h].raise(largest[h]);
#pragma unroll
      for (auto& fragment : output) fragment[h] *= factor, fragment[2 + h] *= factor;
    }
  }

  // Turns 16 tokens' scores into weights, laid out as the MMA's second operand.
  INLINE uint2 weigh(const float (&scores)[4]) {
    const auto eight_tokens = [&](int i) {
      return transpose_8x8(pack<Operand>(softmax[0].add(scores[i]), softmax[1].add(scores[i + 1])));
    };
    return {eight_tokens(0), eight_tokens(2)};
  }

  INLINE void accumulate(uint2 weights, const Tile& v, int row, int byte, int valid) {
    // Rows past the end may hold NaN, which a weight of zero would not silence.
    const auto tokens_mask = [&](int first) {
      const int left = valid - first - fragment_column();
      return left >= 2 ? 0xffffffffu : left == 1 ? 0xffffu : 0u;
    };
    const u32 early = tokens_mask(0), late = tokens_mask(8);
#pragma unroll
    for (int span = 0; span < C::spans; ++span) {
      Fragment16x16 raw = load_fragment_transposed(v.address(row, 32 * span + byte));
      raw = {raw.x & early, raw.y & early, raw.z & late, raw.w & late};
      if constexpr (C::narrow_cache) {
        // A register holds two channels of two tokens, token by token; regroup it by channel.
        const auto widen = [](u32 left, u32 right) {
          const uint2 l = widen_e4m3(__byte_perm(left, 0, 0x3120));
          const uint2 r = widen_e4m3(__byte_perm(right, 0, 0x3120));
          return Fragment16x16{l.x, l.y, r.x, r.y};
        };
        mma<Operand>(output[2 * span], widen(raw.x, raw.z), weights);
        mma<Operand>(output[2 * span + 1], widen(raw.y, raw.w), weights);
      } else {
        mma<Operand>(output[span], raw, weights);
      }
    }
  }

  uint2 query[C::fragments];
  float logit_scale[2];
  Softmax softmax[2] = {Softmax::empty(), Softmax::empty()};  // the sums are this lane's alone
  float output[C::fragments][4] = {};
};

}  // namespace jc::decode
