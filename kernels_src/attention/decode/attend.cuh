// One consumer warp's attention: its rows of one request, over its part of each tile.
#pragma once

#include "mask.cuh"
#include "row_tile.cuh"
#include "rows.cuh"
#include "shift.cuh"

namespace jc::decode {

template <class C>
class WarpAttention {
  using Tile = typename C::Tile;
  using Operand = typename C::Operand;
  static constexpr int steps = C::warp_tokens / 16;
  using AllLogits = Logits[C::row_tiles][steps];

 public:
  INLINE WarpAttention(const typename C::Arguments& params, Request request, const Rows<C>& rows,
                       int first_row, float scale, const RopeChannel* channels)
      : params(params), request(request), channels(channels) {
#pragma unroll
    for (int t = 0; t < C::row_tiles; ++t) {
      const int mine = first_row + 8 * t + fragment_row();
      const u16* row = params.q_row(rows[mine].token, rows[mine].head);
      queries[t].load(params, mine < rows.count ? row : nullptr, scale);
      if constexpr (C::drafts) {
#pragma unroll
        for (int r = 0; r < 2; ++r)
          if (const int result = first_row + 8 * t + fragment_column() + r; result < rows.count)
            masks[t][r].load(params, request, rows[result].draft);
      }
    }
  }

  // Attends to this warp's slots of a KV tile. They start at `first`, from which `range` counts.
  INLINE void attend(const Tile& k, const Tile& v, int first, SlotRange<C> range) {
    AllLogits logits;
#pragma unroll
    for (int step = 0; step < steps; ++step)
      score(logits, step, k, first + 16 * step, range.from(16 * step));
    if constexpr (C::drafts) apply_draft_masks(logits, range.token_offset);
#pragma unroll
    for (int t = 0; t < C::row_tiles; ++t) row_tiles[t].update_maxima(logits[t]);
#pragma unroll
    for (int step = 0; step < steps; ++step)
      accumulate(logits, step, v, first + 16 * step, range.from(16 * step));
  }

  INLINE void store(PartialRow<C>* partials) {
#pragma unroll
    for (int t = 0; t < C::row_tiles; ++t) row_tiles[t].store(partials + 8 * t);
  }

 private:
  static INLINE int slot_of(int logit) { return fragment_row() + logit / 2 * 8; }

  INLINE void score(AllLogits& logits, int step, const Tile& k, int first,
                    SlotRange<C> range) const {
    float acc[C::row_tiles][2][4] = {};  // two chains of dependent MMAs in place of one
    if constexpr (C::position_shift) {
      const int2 positions{request.rotary_position(params, range.token_offset + slot_of(0)),
                           request.rotary_position(params, range.token_offset + slot_of(2))};
      for_each_key_fragment<C>(k, first, [&](int f, Fragment16x16 keys) {
        const RotatedKeys rotated = rotate_keys<C>(keys, f, positions, channels);
        mma<Operand>(acc[0][0], rotated.cos, queries[0].fragments[f]);
        mma<Operand>(acc[0][1], rotated.sin, queries[0].fragments[C::fragments + f]);
      });
    } else {
      for_each_key_fragment<C>(k, first, [&](int f, Fragment16x16 keys) {
#pragma unroll
        for (int t = 0; t < C::row_tiles; ++t)
          mma<Operand>(acc[t][f % 2], keys, queries[t].fragments[f]);
      });
    }
#pragma unroll
    for (int t = 0; t < C::row_tiles; ++t)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float logit = capped((acc[t][0][i] + acc[t][1][i]) * queries[t].logit_scale[i % 2]);
        logits[t][step][i] = range.holds(slot_of(i)) ? logit : minus_infinity();
      }
  }

  INLINE float capped(float logit) const {
    const float cap = params.softcap * log2_e;
    return C::softcap ? cap * fast_tanh(__fdividef(logit, cap)) : logit;
  }

  // Only the tiles at a history's two ends have tokens that some draft does not see.
  INLINE void apply_draft_masks(AllLogits& logits, int first_token) const {
    bool all_seen = true;
#pragma unroll
    for (int row = 0; row < 2 * C::row_tiles; ++row)
      all_seen &= masks[row / 2][row % 2].sees_all(request, first_token, first_token + 16 * steps);
    if (__all_sync(whole_warp, all_seen)) return;
#pragma unroll
    for (int t = 0; t < C::row_tiles; ++t)
#pragma unroll
      for (int step = 0; step < steps; ++step)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (!masks[t][i % 2].sees(request, first_token + 16 * step + slot_of(i)))
            logits[t][step][i] = minus_infinity();
  }

  INLINE void accumulate(const AllLogits& logits, int step, const Tile& v, int first,
                         SlotRange<C> range) {
    uint2 weights[C::row_tiles];
#pragma unroll
    for (int t = 0; t < C::row_tiles; ++t) weights[t] = row_tiles[t].exponentiate(logits[t][step]);
    for_each_value_fragment<C>(v, first, range, [&](int f, Fragment16x16 values) {
#pragma unroll
      for (int t = 0; t < C::row_tiles; ++t) row_tiles[t].accumulate(f, values, weights[t]);
    });
  }

  const typename C::Arguments& params;
  const Request request;
  const RopeChannel* const channels;
  Queries<C> queries[C::row_tiles];
  DraftMask<C> masks[C::row_tiles][2];
  RowTile<C> row_tiles[C::row_tiles];
};

}  // namespace jc::decode
