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
    const int warp_row = own_row() - fragment_row();
    unmasked_from = uniform(params.band.begin(position_of(warp_row + 15)));
    unmasked_until = uniform(params.band.end(position_of(warp_row), kv_len) - C::tile_kv);
    factor = work.logit_scale;
    if constexpr (C::alibi)
#pragma unroll
      for (int r = 0; r < 2; ++r)
        slopes[r] = params.slope_of(work.head + TileRow<C>(params, own_row() + 8 * r).head) * log2_e;
    if constexpr (C::block_scales) {
      const int head = work.request * params.heads + work.head;
      factor *= params.q_scale.of_block(head, work.first_query + own_row());
    }
    factor = __int_as_float(uniform(__float_as_int(factor)));
    if constexpr (C::custom_mask)
      mask_row = u32(params.mask_rows[work.request] + work.first_query + own_row()) / 64;
  }

  // Starts the loads that `apply` needs, so that they overlap the dot products.
  INLINE void prefetch_mask(int key) {
    if constexpr (C::custom_mask)
#pragma unroll
      for (int w = 0; w < count / 32; ++w) {
        const int column = key / 64 + w;
        const i64 tile = i64(mask_row) * params.mask_width + column;
        const bool exists = mask_row < params.mask_height && column < params.mask_width;
        const u32 thread = threadIdx.x % warpgroup_threads;
        mask[w] = exists ? params.mask[tile * warpgroup_threads + thread] : 0;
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
      const float bias[] = {slope(0) * (column - position_of(own_row())),
                            slope(1) * (column - position_of(own_row() + 8))};
      each(x, [&](float value, int i) {
        return value * scale + (slope(row_half_of(i)) * column_of(i) + bias[row_half_of(i)]);
      });
      scale = 1;
    }
    if (scale < 0 || key > unmasked_until || key < unmasked_from)
      flip_and_mask(x, key, scale < 0);
    if constexpr (C::custom_mask) mask_out(x, [&](int i) { return !(mask[i / 32] >> i % 32 & 1); });
    return fmaxf(fabsf(scale), 1e-37f);  // zero times a masked logit, -inf, would be NaN
  }

 private:
  INLINE int position_of(int row) const { return first_position + TileRow<C>(params, row).query; }

  INLINE float slope(int row_half) const { return slopes[C::packs_heads ? row_half : 0]; }

  // Most tiles need none of this, and pass it in one branch.
  INLINE void flip_and_mask(float (&x)[count], int key, bool negative) const {
    const int column = key + fragment_column();
    int row = own_row();
    asm volatile("" : "+r"(row));  // the bounds would take registers if they left the mainloop
    const int positions[] = {position_of(row), position_of(row + 8)};
    if (negative) each(x, [](float value, int) { return -value; });
    if (key > unmasked_until) {
      const int ends[] = {params.band.end(positions[0], kv_len) - column,
                          params.band.end(positions[1], kv_len) - column};
      mask_out(x, [&](int i) { return column_of(i) >= ends[row_half_of(i)]; });
    }
    if (key < unmasked_from) {
      const int begins[] = {params.band.begin(positions[0]) - column,
                            params.band.begin(positions[1]) - column};
      mask_out(x, [&](int i) { return column_of(i) < begins[row_half_of(i)]; });
    }
  }

  template <class Map>
  static INLINE void each(float (&x)[count], Map map) {
#pragma unroll
    for (int i = 0; i < count; ++i) x[i] = map(x[i], i);
  }

  template <class Masked>
  static INLINE void mask_out(float (&x)[count], Masked masked) {
    each(x, [&](float value, int i) { return masked(i) ? minus_infinity() : value; });
  }

  const Params& params;
  float factor, slopes[2];
  int first_position, kv_len;
  int unmasked_from, unmasked_until;  // tiles that start between these need no mask in this warp
  u32 mask_row, mask[ceil_div(count, 32)];
};

}  // namespace jc::prefill
