// From a tile's scores, Q K', to its logits: scales, soft cap, ALiBi and masks.
#pragma once

#include "config.cuh"

namespace jc::prefill {

template <class C>
class LogitTransform {
  static constexpr int count = C::tile_kv / 2;

 public:
  INLINE explicit LogitTransform(const Params& params) : params(params) {}

  INLINE void start(const WorkTile& work) {
    first_position = uniform(work.first_position);
    kv_len = uniform(work.valid_end);
    const int warp_row = C::row() - fragment_row();
    unmasked_from = uniform(params.band.begin(position_of(warp_row + 15)));
    unmasked_until = uniform(params.band.end(position_of(warp_row), kv_len) - C::tile_kv);
    factor = work.logit_scale;
    if constexpr (C::alibi)
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const TileRow<C> row(params, C::row() + 8 * r);
        slopes[r] = params.slope_of(work.head + row.head) * log2_e;
      }
    if constexpr (C::block_scales) {
      const int head = work.request * params.heads + work.head;
      factor *= params.q_scale.of_block(head, work.first_query + C::row());
    }
    factor = uniform(factor);
    if constexpr (C::custom_mask)
      mask_row = u32(params.mask_rows[work.request] + work.first_query + C::row()) / 64;
  }

  // Starts the loads that `apply` needs, so that they overlap the dot products.
  INLINE void prefetch_mask(int key) {
    if constexpr (C::custom_mask)
#pragma unroll
      for (int w = 0; w < ceil_div(count, 32); ++w) {
        const int column = key / 64 + w;
        const i64 tile = i64(mask_row) * params.mask_width + column;
        const bool exists = mask_row < params.mask_height && column < params.mask_width;
        const u32 thread = threadIdx.x % warpgroup_threads;
        mask[w] = exists ? params.mask[tile * warpgroup_threads + thread] : 0;
        if constexpr (C::tile_kv < 64) mask[w] >>= key % 64 / 2;
      }
  }

  // Returns a positive scale that is still to be applied: the logits, in base 2, are `x` times it.
  // The softmax fuses that product with its subtraction of the maximum.
  INLINE float apply(float (&x)[count], int key, float k_scale) const {
    float scale = C::block_scales ? factor * k_scale : factor;
    if constexpr (C::softcap) {
      const float cap = params.softcap * log2_e, inner = __fdividef(scale, cap);
      each(x, [&](float value, int) { return fast_tanh(value * inner); });
      scale = cap;
    }
    if constexpr (C::alibi) {
      const int column = key + fragment_column();
      const float bias[] = {slope(0) * (column - position_of(C::row())),
                            slope(1) * (column - position_of(C::row() + 8))};
      each(x, [&](float value, int i) {
        return value * scale + (slope(row_half_of(i)) * column_of(i) + bias[row_half_of(i)]);
      });
      scale = 1;
    }
    if (scale < 0 || key > unmasked_until || key < unmasked_from)
      flip_and_mask(x, key, scale < 0);
    if constexpr (C::custom_mask)
      each(x, [&](float value, int i) {
        return mask[i / 32] >> i % 32 & 1 ? value : minus_infinity();
      });
    return fmaxf(fabsf(scale), 1e-37f);  // zero times a masked logit, -inf, would be NaN
  }

 private:
  INLINE int position_of(int row) const { return first_position + TileRow<C>(params, row).query; }

  INLINE float slope(int row_half) const { return slopes[C::packs_heads ? row_half : 0]; }

  // Most tiles need none of this, and pass it in one branch.
  INLINE void flip_and_mask(float (&x)[count], int key, bool negative) const {
    const int column = key + fragment_column();
    const int row = opaque(C::row());
    const int positions[] = {position_of(row), position_of(row + 8)};
    u32 seen[] = {below(params.band.end(positions[0], kv_len) - column),
                  below(params.band.end(positions[1], kv_len) - column)};
    if (key < unmasked_from)
#pragma unroll
      for (int r = 0; r < 2; ++r) seen[r] &= ~below(params.band.begin(positions[r]) - column);
    if (negative) each(x, [](float value, int) { return -value; });

    // In this order ptxas turns the bits into predicates seven at a time.
#pragma unroll
    for (int r = 0; r < 2; ++r)
#pragma unroll
      for (int bit = 0; bit < count / 2; ++bit)
        if (!(seen[r] >> bit & 1)) x[bit / 2 * 4 + 2 * r + bit % 2] = minus_infinity();
  }

  // A bit for each of this lane's columns in a row, set for those less than `limit` past its first.
  static INLINE u32 below(int limit) {
    static_assert(count / 2 <= 32, "a row's bits must fit in a register");
    const u32 columns = max(limit, 0);
    return __funnelshift_lc(~0u, 0, columns / 8 * 2 + min(columns % 8, 2u));
  }

  template <class Map>
  static INLINE void each(float (&x)[count], Map map) {
#pragma unroll
    for (int i = 0; i < count; ++i) x[i] = map(x[i], i);
  }

  const Params& params;
  float factor, slopes[2];
  int first_position, kv_len;
  int unmasked_from, unmasked_until;  // tiles that start between these need no mask in this warp
  u32 mask_row, mask[ceil_div(count, 32)];
};

}  // namespace jc::prefill
