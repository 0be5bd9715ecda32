// From a tile's dot products to its logits: scales, soft cap, ALiBi and masks.
#pragma once

#include "config.cuh"

namespace jc::prefill {

template <class C>
class LogitMaker {
  static constexpr int count = C::tile_kv / 2;

 public:
  INLINE explicit LogitMaker(const Params& params) : params(params) {
    if constexpr (!C::block_scales) factor = base() * params.q_scale.get() * params.k_scale.get();
  }

  INLINE void start(const Work& work) {
    first_of_warp = uniform(work.first_position + own_row() - fragment_row());
    kv_len = uniform(work.valid_end);
    all_see_from = params.band.begin(first_of_warp + 15);
    all_see_until = params.band.end(first_of_warp, kv_len) - C::tile_kv;
    if constexpr (C::alibi) slope = params.slope_of(work.head) * log2_e;
    if constexpr (C::block_scales) {
      const int head = work.request * params.heads + work.head;
      const float q_scale = params.q_scale.of_block(head, work.first_query + own_row());
      factor = __int_as_float(uniform(__float_as_int(base() * q_scale)));
    }
    if constexpr (C::custom_mask)
      mask_row = u32(params.mask_rows[work.request] + work.first_query + own_row()) / 64;
  }

  // Starts the loads that `make` needs, so that they overlap the dot products.
  INLINE void fetch(int key) {
    if constexpr (C::custom_mask)
#pragma unroll
      for (int w = 0; w < count / 32; ++w) {
        const int column = key / 64 + w;
        const i64 tile = i64(mask_row) * params.mask_width + column;
        const bool exists = mask_row < params.mask_height && column < params.mask_width;
        mask[w] = exists ? params.mask[tile * group_threads + threadIdx.x % group_threads] : 0;
      }
  }

  // The logits, in base 2, are `x` times the result. That is positive, so it can wait for the
  // exponential's own multiplication.
  INLINE float make(float (&x)[count], int key, float k_scale) const {
    float left = C::block_scales ? factor * k_scale : factor;
    if constexpr (C::softcap) {
      const float cap = params.softcap * log2_e, inner = __fdividef(left, cap);
      each(x, [&](float value, int) { return fast_tanh(value * inner); });
      left = cap;
    }
    if constexpr (C::alibi) {
      const int distance = key + fragment_column() - first_of_warp - fragment_row();
      const float bias[] = {slope * distance, slope * (distance - 8)};
      each(x, [&](float value, int i) {
        return value * left + (slope * column_of(i) + bias[row_half_of(i)]);
      });
      left = 1;
    }
    if (left < 0 || key > all_see_until || key < all_see_from) flip_and_mask(x, key, left < 0);
    if constexpr (C::custom_mask) hide(x, [&](int i) { return !(mask[i / 32] >> i % 32 & 1); });
    return fmaxf(fabsf(left), 1e-37f);  // zero times a hidden logit would be NaN
  }

 private:
  INLINE float base() const { return params.scale.get() * log2_e; }

  // Most tiles need none of this, and pass it in one branch.
  INLINE void flip_and_mask(float (&x)[count], int key, bool negative) const {
    const int column = key + fragment_column(), position = first_of_warp + fragment_row();
    if (negative) each(x, [](float value, int) { return -value; });
    if (key > all_see_until) {
      const int ends[] = {params.band.end(position, kv_len) - column,
                          params.band.end(position + 8, kv_len) - column};
      hide(x, [&](int i) { return column_of(i) >= ends[row_half_of(i)]; });
    }
    if (key < all_see_from) {
      const int begins[] = {params.band.begin(position) - column,
                            params.band.begin(position + 8) - column};
      hide(x, [&](int i) { return column_of(i) < begins[row_half_of(i)]; });
    }
  }

  template <class Map>
  static INLINE void each(float (&x)[count], Map map) {
#pragma unroll
    for (int i = 0; i < count; ++i) x[i] = map(x[i], i);
  }

  template <class Hidden>
  static INLINE void hide(float (&x)[count], Hidden hidden) {
    each(x, [&](float value, int i) { return hidden(i) ? minus_infinity() : value; });
  }

  const Params& params;
  float factor, slope;
  int first_of_warp;  // its first query's position
  int kv_len;
  int all_see_from, all_see_until;  // tiles that start between these need no mask in this warp
  u32 mask_row, mask[ceil_div(count, 32)];
};

}  // namespace jc::prefill
