// One consumer warp's attention: its rows of one request, over its part of each tile.
#pragma once

#include "octet.cuh"
#include "rows.cuh"
#include "shift.cuh"
#include "sight.cuh"

namespace jc::decode {

template <class C>
class WarpAttention {
  using Tile = typename C::Tile;
  using Operand = typename C::Operand;
  static constexpr int steps = C::warp_tokens / 16;
  using AllLogits = Logits[C::octets][steps];

 public:
  INLINE WarpAttention(const typename C::Arguments& params, Request request, const Rows<C>& rows,
                       int first_row, float scale, const Spin* spins)
      : params(params), request(request), spins(spins) {
#pragma unroll
    for (int o = 0; o < C::octets; ++o) {
      const int mine = first_row + 8 * o + fragment_row();
      const u16* row = params.q_row(rows[mine].token, rows[mine].head);
      queries[o].load(params, mine < rows.count ? row : nullptr, scale);
      if constexpr (C::drafts) {
#pragma unroll
        for (int r = 0; r < 2; ++r)
          if (const int result = first_row + 8 * o + fragment_column() + r; result < rows.count)
            sights[o][r].load(params, request, rows[result].draft);
      }
    }
  }

  // Takes in this warp's slots of a tile. They start at `first`, from which `run` counts.
  INLINE void attend(const Tile& k, const Tile& v, int first, Run<C> run) {
    AllLogits logits;
#pragma unroll
    for (int step = 0; step < steps; ++step)
      score(logits, step, k, first + 16 * step, run.from(16 * step));
    if constexpr (C::drafts) hide_unseen(logits, run.token_offset);
#pragma unroll
    for (int o = 0; o < C::octets; ++o) octets[o].raise_maxima(logits[o]);
#pragma unroll
    for (int step = 0; step < steps; ++step)
      accumulate(logits, step, v, first + 16 * step, run.from(16 * step));
  }

  INLINE void store(Partial<C>* partials) {
#pragma unroll
    for (int o = 0; o < C::octets; ++o) octets[o].store(partials + 8 * o);
  }

 private:
  static INLINE int slot_of(int logit) { return fragment_row() + logit / 2 * 8; }

  INLINE void score(AllLogits& logits, int step, const Tile& k, int first, Run<C> run) const {
    float sums[C::octets][2][4] = {};  // two chains of dependent MMAs in place of one
    if constexpr (C::position_shift) {
      const int2 positions{request.rotary_position(params, run.token_offset + slot_of(0)),
                           request.rotary_position(params, run.token_offset + slot_of(2))};
      for_each_key_fragment<C>(k, first, [&](int f, Fragment16x16 keys) {
        const SpunKeys spun = spin_keys<C>(keys, f, positions, spins);
        mma<Operand>(sums[0][0], spun.cos, queries[0].fragments[f]);
        mma<Operand>(sums[0][1], spun.sin, queries[0].fragments[C::fragments + f]);
      });
    } else {
      for_each_key_fragment<C>(k, first, [&](int f, Fragment16x16 keys) {
#pragma unroll
        for (int o = 0; o < C::octets; ++o)
          mma<Operand>(sums[o][f % 2], keys, queries[o].fragments[f]);
      });
    }
#pragma unroll
    for (int o = 0; o < C::octets; ++o)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float logit = capped((sums[o][0][i] + sums[o][1][i]) * queries[o].logit_scale[i % 2]);
        logits[o][step][i] = run.holds(slot_of(i)) ? logit : minus_infinity();
      }
  }

  INLINE float capped(float logit) const {
    const float cap = params.softcap * log2_e;
    return C::softcap ? cap * fast_tanh(__fdividef(logit, cap)) : logit;
  }

  // Only the tiles at a history's two ends have tokens that some draft does not see.
  INLINE void hide_unseen(AllLogits& logits, int first_token) const {
    bool all_seen = true;
#pragma unroll
    for (int row = 0; row < 2 * C::octets; ++row)
      all_seen &= sights[row / 2][row % 2].sees_all(request, first_token, first_token + 16 * steps);
    if (__all_sync(whole_warp, all_seen)) return;
#pragma unroll
    for (int o = 0; o < C::octets; ++o)
#pragma unroll
      for (int step = 0; step < steps; ++step)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (!sights[o][i % 2].sees(request, first_token + 16 * step + slot_of(i)))
            logits[o][step][i] = minus_infinity();
  }

  INLINE void accumulate(const AllLogits& logits, int step, const Tile& v, int first, Run<C> run) {
    uint2 weights[C::octets];
#pragma unroll
    for (int o = 0; o < C::octets; ++o) weights[o] = octets[o].weigh(logits[o][step]);
    for_each_value_fragment<C>(v, first, run, [&](int f, Fragment16x16 values) {
#pragma unroll
      for (int o = 0; o < C::octets; ++o) octets[o].accumulate(f, values, weights[o]);
    });
  }

  const typename C::Arguments& params;
  const Request request;
  const Spin* const spins;
  Queries<C> queries[C::octets];
  Sight<C> sights[C::octets][2];
  Octet<C> octets[C::octets];
};

}  // namespace jc::decode
