// From a tile's scores, Q K', to its logits: scales, soft cap, ALiBi and masks.
#pragma once

#include "config.cuh"

namespace jc::prefill {

template <class C>
class LogitTransform {
  static constexpr int count = C::tile_kv / 2;

 public:
  INLINE explicit LogitTransform(const Params& params) : params(params) {
    if constexpr (!C::block_scales) factor = base() * params.q_scale.get() * params.k_scale.get();
  }

  INLINE void start(const WorkTile& work) {
    first_of_warp = uniform(work.first_position + own_row() - fragment_row());
    kv_len = uniform(work.valid_end);
    unmasked_from = params.band.begin(first_of_warp + 15);
    unmasked_until = params.band.end(first_of_warp, kv_len) - C::tile_kv;
    if constexpr (C::alibi) slope = params.slope_of(work.head) * log2_e;
    if constexpr (C::block_scales) {
      const int head = work.request * params.heads + work.head;
      const float q_scale = params.q_scale.of_block(head, work.first_query + own_row());
      factor = __int_as_float(uniform(__float_as_int(base() * q_scale)));
    }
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
      const int distance = key + fragment_column() - first_of_warp - fragment_row();
      const float bias[] = {slope * distance, slope * (distance - 8)};
      each(x, [&](float value, int i) {
        return value * scale + (slope * column_of(i) + bias[row_half_of(i)]);
      });
      scale = 1;
    }
    if (scale < 0 || key > unmasked_until || key < unmasked_from)
      flip_and_mask(x, key, scale < 0);
    if constexpr (C::custom_mask) mask_out(x, [&](int i) { return !(mask[i / 32] >> i % 32 & 1); });
    return fmaxf(fabsf(scale), 1e-37f);  // zero times a masked logit, -inf, would be NaN
  }

 private:
  INLINE float base() const { return params.scale.get() * log2_e; }

  // Most tiles need none of this, and pass it in one branch.
  INLINE void flip_and_mask(float (&x)[count], int key, bool negative) const {
    const int column = key + fragment_column();
    int position = first_of_warp + fragment_row();
    // These variants would spill if the bounds were hoisted out of the mainloop.
    if constexpr (C::fp8_weights && (C::integer_scores || C::stats))
      asm volatile("" : "+r"(position));
    if (negative) each(x, [](float value, int) { return -value; });
    if (key > unmasked_until) {
      const int ends[] = {params.band.end(position, kv_len) - column,
                          params.band.end(position + 8, kv_len) - column};
      mask_out(x, [&](int i) { return column_of(i) >= ends[row_half_of(i)]; });
    }
    if (key < unmasked_from) {
      const int begins[] = {params.band.begin(position) - column,
                            params.band.begin(position + 8) - column};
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
  float factor, slope;
  int first_of_warp;  // its first query's position
  int kv_len;
  int unmasked_from, unmasked_until;  // tiles that start between these need no mask in this warp
  u32 mask_row, mask[ceil_div(count, 32)];
};

}  // namespace jc::prefill
