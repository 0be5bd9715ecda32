// A consumer warpgroup's mainloop, for 64 queries of each work tile.
//
// A step issues Q K' for one KV tile and P V for the tile before, and does the softmax while P V
// runs. The steps run on across work tiles, so the tensor cores never drain. The warpgroups issue
// in turns (ping-pong), so that one's softmax overlaps another's wgmmas.
#pragma once

#include "rows.cuh"

namespace jc::prefill {

template <class C>
class Consumer {
  using Rescale = typename RowSoftmax<C>::Rescale;
  static constexpr int count = C::tile_kv / 2;

 public:
  INLINE Consumer(const Params& params, Shared<C>& shared, int group)
      : params(params), shared(shared), group(group), logits(params) {}

  INLINE void run() {
    if (!start_work_tile()) return;
    if (group == C::consumers - 1) pass_turn();
    wait_for_turn();
    start_scores();
    pass_turn();
    finish_scores<0>();
    pack_weights();
    clear_acc();  // left undefined, they make NVRTC before 12.9 serialise the wgmmas

    for (;;) {
      bool add = false;
#pragma unroll 1
      for (; key >= first_key; add = true) {
        rescale(step(add));
        pack_weights();
      }
      RowSoftmax<C> finished = rows;
      const auto finished_at = work_at.next();
      const bool more = start_work_tile();
      if (more) {
        step(add);
      } else {
        start_values(add);
        finish_values();
      }
      finished.store(params, shared.work_tiles[finished_at.stage], acc);
      if (!more) return;
      if constexpr (C::fp8_weights) {
        clear_acc();
        pending_rescale = {};
      }
      shared.work_ring.release(finished_at);
      pack_weights();
    }
  }

 private:
  INLINE bool start_work_tile() {
    shared.work_ring.wait(work_at);
    const WorkTile& work = shared.work_tiles[work_at.stage];
    if (uniform(work.request) < 0) return false;
    key = uniform(work.last_key);
    first_key = uniform(work.first_key);
    logits.start(work);
    rows = {};

    shared.q_ring.wait(q_at);
    if constexpr (C::q_in_registers) {
      const int row = threadIdx.x / warp_size * 16 + lane_id() % 16;
#pragma unroll
      for (int s = 0; s < C::score_steps; ++s)
        q[s] = load_fragment(shared.q[0].address(row, 32 * s + lane_id() / 16 * 16));
      shared.q_ring.release(q_at.next());
    }
    return true;
  }

  INLINE Rescale step(bool add) {
    wait_for_turn();
    start_scores();
    start_values(add);
    pass_turn();
    const Rescale rescale = finish_scores<1>();
    finish_values();
    return rescale;
  }

  INLINE void wait_for_turn() const { named_sync(2 + group, 2 * warpgroup_threads); }

  INLINE void pass_turn() const {
    named_arrive(2 + (group + 1 == C::consumers ? 0 : group + 1), 2 * warpgroup_threads);
  }

  INLINE auto& scores() {
    if constexpr (C::integer_scores) return integers; else return x;
  }

  INLINE void start_scores() {
    logits.prefetch_mask(key);
    shared.k_rings.ready.wait(k_at);
    const Descriptor queries(shared.q[q_at.stage], group * warpgroup_rows);
    const Descriptor keys(shared.k.tiles[k_at.stage]);
    wgmma_fence();
#pragma unroll
    for (int s = 0; s < C::score_steps; ++s)
      if constexpr (C::q_in_registers) wgmma<typename C::Query>(scores(), q[s], keys.columns(s), s);
      else wgmma<typename C::Query>(scores(), queries.columns(s), keys.columns(s), s);
    wgmma_commit();
  }

  template <int Pending>
  INLINE Rescale finish_scores() {
    wgmma_wait<Pending>(scores());
    const TileScales scales = C::block_scales ? shared.k_rings.scales[k_at.stage] : TileScales{};
    shared.k_rings.ready.release(k_at.next());
    if (!C::q_in_registers && key == first_key) shared.q_ring.release(q_at.next());
    if constexpr (C::integer_scores)
#pragma unroll
      for (int i = 0; i < count; ++i) x[i] = integers[i];
    const Rescale rescale = rows.exponentiate(x, logits.apply(x, key, scales.k), scales);
    fence_registers(x);
    key -= C::tile_kv;
    return rescale;
  }

  INLINE void pack_weights() {
    using Operand = typename C::V::Operand;
#pragma unroll
    for (int s = 0; s < C::value_steps; ++s) {
      const float* w = &x[s * count / C::value_steps];
      const auto two = [&](int i) -> u32 { return pack<Operand>(w[i], w[i + 1]); };
      const auto four = [&](int i) { return two(i) | two(i + 4) << 16; };
      if constexpr (C::fp8_weights) weights[s] = {four(0), four(2), four(8), four(10)};
      else weights[s] = {two(0), two(2), two(4), two(6)};
    }
  }

  // The tensor cores keep only some 14 bits of an e4m3 sum, and would drop most of a long
  // history. So each tile is summed apart, and then added in float32.
  INLINE auto& products() { return C::fp8_weights ? tile_acc : acc; }

  INLINE void start_values(bool add) {
    shared.v_rings.ready.wait(v_at);
    const Descriptor values(shared.v.tiles[v_at.stage]);
    if constexpr (!C::fp8_weights) fence_registers(acc);
    wgmma_fence();
#pragma unroll
    for (int s = 0; s < C::value_steps; ++s)
      wgmma<typename C::V::Operand, !C::fp8_weights>(
          products(), weights[s], C::fp8_weights ? values.columns(s) : values.rows(s),
          s || (add && !C::fp8_weights));
    wgmma_commit();
  }

  INLINE void finish_values() {
    wgmma_wait<0>(products());
    shared.v_rings.ready.release(v_at.next());
    if constexpr (C::fp8_weights)
#pragma unroll
      for (int i = 0; i < C::V::channels / 2; ++i)
        acc[i] = acc[i] * pending_rescale.factors[row_half_of(i)] + tile_acc[i];
  }

  INLINE void rescale(Rescale by) {
    if constexpr (C::fp8_weights) pending_rescale = by;
    else if (by.needed)
#pragma unroll
      for (int i = 0; i < C::V::channels / 2; ++i) acc[i] *= by.factors[row_half_of(i)];
  }

  INLINE void clear_acc() {
#pragma unroll
    for (int i = 0; i < C::V::channels / 2; ++i) acc[i] = 0;
    fence_registers(acc);
  }

  const Params& params;
  Shared<C>& shared;
  const int group;
  Pipeline<4>::Cursor work_at;
  typename Pipeline<C::q_stages>::Cursor q_at;
  typename Pipeline<C::stages>::Cursor k_at, v_at;
  int key, first_key;  // KV tiles are taken downwards, from `key` to `first_key`

  LogitTransform<C> logits;
  RowSoftmax<C> rows;
  Fragment16x16 q[C::score_steps], weights[C::value_steps];
  int integers[count];
  float x[count];  // scores, then logits, and then the softmax's weights
  Accumulators<C> acc, tile_acc;
  Rescale pending_rescale = {};  // applied to `acc` when `tile_acc` is next added
};

}  // namespace jc::prefill
