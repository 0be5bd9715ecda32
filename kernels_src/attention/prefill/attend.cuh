// A consumer warpgroup's mainloop, for 64 queries of each work tile.
//
// A step issues Q K' for one KV tile and P V for the tile before, and then does the softmax. With
// 16-bit weights the warpgroups issue in turns (ping-pong), so that one's softmax overlaps
// another's wgmmas. The steps run on across work tiles, so the tensor cores never drain.
#pragma once

#include "epilogue.cuh"
#include "logits.cuh"

namespace jc::prefill {

template <class C>
class Consumer {
  using Rescale = typename RowSoftmax<C>::Rescale;
  static constexpr int count = C::tile_kv / 2;

 public:
  INLINE Consumer(const Params& params, Shared<C>& shared, int group)
      : params(params), shared(shared), group(group), logits(params) {}

  INLINE void run() {
    if (group == C::consumers - 1) pass_turn();
    for (int groups; (groups = warpgroups_of_next_tile()) > 0;) {
      if (group < groups) attend_while_there_are_rows(); else sit_out();
      __syncwarp();  // or ptxas takes the loop for divergent, and uses no uniform registers in it
    }
  }

 private:
  // 0 when all is done.
  INLINE int warpgroups_of_next_tile() {
    shared.work_ring.wait(shared.work_ring.after(tiles_done));
    return shared.work_tile(tiles_done).warpgroups;
  }

  // Takes its turns and frees the buffers, with no work for the tensor cores.
  INLINE void sit_out() {
    const WorkTile& work = shared.work_tile(tiles_done);
    shared.q_ring.wait(q_at);
    shared.q_ring.release(q_at.next());
#pragma unroll 1
    for (int steps = work.last_key - work.first_key; steps >= 0; steps -= C::tile_kv) {
      wait_for_turn();
      pass_turn();
      shared.k_rings.ready.wait(k_at);
      shared.k_rings.release(k_at.next());
      shared.v_rings.ready.wait(v_at);
      shared.v_rings.release(v_at.next());
    }
    shared.release_work_tile(tiles_done++);
  }

  INLINE void attend_while_there_are_rows() {
    start_work_tile();
    wait_for_turn();
    start_scores();
    pass_turn();
    finish_scores<0>();
    start_softmax();
    rows.weigh(x, scale, weights);
    clear_acc();  // left undefined, they make NVRTC before 12.9 serialise the wgmmas
    pending_rescale = {};

    for (;;) {
      bool add = false;
#pragma unroll 1
      for (; key >= first_key; add = true) step(add);
      RowSoftmax<C> finished = rows;
      const u32 finished_tile = tiles_done++;
      const bool more = group < warpgroups_of_next_tile();
      if (more) {
        start_work_tile();
        first_step(add);
      } else {
        start_values(add);
        finish_values();
      }
      if constexpr (C::sums_by_wgmma) finished.set_sums(sums);
      Epilogue<C>(params, shared.work_tile(finished_tile), finished, acc).run();
      shared.release_work_tile(finished_tile);
      if (!more) return;
      if constexpr (C::fp8_weights) {
        clear_acc();
        pending_rescale = {};
      }
    }
  }

  INLINE void start_work_tile() {
    const WorkTile& work = shared.work_tile(tiles_done);
    key = uniform(work.last_key);
    first_key = uniform(work.first_key);
    logits.start(work);

    shared.q_ring.wait(q_at);
    if constexpr (C::q_in_registers) {
      const int row = opaque(threadIdx.x / warp_size * 16 + lane_id() % 16);
#pragma unroll
      for (int s = 0; s < C::score_steps; ++s) {
        const u32 address = shared.q[0].address(row, 32 * s + lane_id() / 16 * 16);
        q[s] = load_fragment(row < work.rows ? address : shared_address(&shared.zeros));
      }
      shared.q_ring.release(q_at.next());
    }
  }

  // Unused rows are made zeros: power limits the clock, and zeros take little.
  INLINE void start_softmax() {
    const int count = shared.work_tile(tiles_done).rows;
    rows = RowSoftmax<C>({C::row() < count, C::row() + 8 < count});
    rows.raise_maxima(x, scale, scales);
  }

  INLINE void step(bool add) {
    multiply(add);
    if constexpr (!C::exact_maxima) {
      finish_values();
      if (rows.try_to_weigh(x, scale, weights)) return;
    }
    const Rescale by = rows.raise_maxima(x, scale, scales);
    if constexpr (C::exact_maxima) finish_values();
    rescale(by);
    rows.weigh(x, scale, weights);
  }

  // Its P V is the last of the work tile before, whose accumulators are then stored as they are.
  INLINE void first_step(bool add) {
    multiply(add);
    start_softmax();
    finish_values();
    rows.weigh(x, scale, weights);
  }

  INLINE void multiply(bool add) {
    wait_for_turn();
    start_scores();
    start_values(add);
    pass_turn();
    finish_scores<1>();
  }

  INLINE void wait_for_turn() const {
    if constexpr (C::takes_turns) named_sync(2 + group, 2 * warpgroup_threads);
  }

  INLINE void pass_turn() const {
    if constexpr (C::takes_turns)
      named_arrive(2 + (group + 1 == C::consumers ? 0 : group + 1), 2 * warpgroup_threads);
  }

  INLINE auto& scores() {
    if constexpr (C::integer_scores) return integers; else return x;
  }

  INLINE void start_scores() {
    logits.prefetch_mask(key);
    shared.k_rings.ready.wait(k_at);
    const Descriptor queries(shared.q[q_at.stage], opaque(group * warpgroup_rows % C::tile_q));
    const Descriptor keys(shared.k.tiles[k_at.stage]);
    wgmma_fence();
#pragma unroll
    for (int s = 0; s < C::score_steps; ++s)
      if constexpr (C::q_in_registers) wgmma<typename C::Query>(scores(), q[s], keys.columns(s), s);
      else wgmma<typename C::Query>(scores(), queries.columns(s), keys.columns(s), s);
    wgmma_commit();
  }

  template <int Pending>
  INLINE void finish_scores() {
    wgmma_wait<Pending>(scores());
    if constexpr (C::block_scales) scales = shared.k_rings.scales[k_at.stage];
    shared.k_rings.release(k_at.next());
    if (!C::q_in_registers && key == first_key) shared.q_ring.release(q_at.next());
    if constexpr (C::integer_scores)
#pragma unroll
      for (int i = 0; i < count; ++i) x[i] = integers[i];
    scale = logits.apply(x, key, scales.k);
    key -= C::tile_kv;
  }

  // The tensor cores keep only some 14 bits of an e4m3 sum, and would drop most of a long
  // history. So each tile is summed apart, and then added in float32.
  INLINE auto& products() { return C::fp8_weights ? tile_acc : acc; }

  INLINE void start_values(bool add) {
    shared.v_rings.ready.wait(v_at);
    constexpr int own_slabs = C::divides_channels ? C::V::Tile::slabs / C::consumers : 0;
    const Descriptor values(shared.v.tiles[v_at.stage], group * own_slabs * C::tile_kv);
    if constexpr (!C::fp8_weights) fence_registers(acc);
    wgmma_fence();
#pragma unroll
    for (int s = 0; s < C::value_steps; ++s)
      wgmma<typename C::V::Operand, !C::fp8_weights>(
          products(), weights[s], C::fp8_weights ? values.columns(s) : values.rows(s),
          s || (add && !C::fp8_weights));
    if constexpr (C::sums_by_wgmma)
#pragma unroll
      for (int s = 0; s < C::value_steps; ++s) shared.summer.start(tile_sums, weights[s], s);
    wgmma_commit();
  }

  INLINE void finish_values() {
    wgmma_wait<0>(products());
    shared.v_rings.release(v_at.next());
    if constexpr (C::fp8_weights)
#pragma unroll
      for (int i = 0; i < C::own_channels / 2; ++i)
        acc[i] = acc[i] * pending_rescale.factors[row_half_of(i)] + tile_acc[i];
    if constexpr (C::sums_by_wgmma) {
      fence_registers(tile_sums);
#pragma unroll
      for (int r = 0; r < 2; ++r) sums[r] = sums[r] * pending_rescale.factors[r] + tile_sums[2 * r];
    }
  }

  INLINE void rescale(Rescale by) {
    if constexpr (C::fp8_weights) pending_rescale = by;
    else if (by.needed)
#pragma unroll
      for (int i = 0; i < C::own_channels / 2; ++i) acc[i] *= by.factors[row_half_of(i)];
  }

  INLINE void clear_acc() {
#pragma unroll
    for (int i = 0; i < C::own_channels / 2; ++i) acc[i] = 0;
    fence_registers(acc);
    sums[0] = sums[1] = 0;
  }

  const Params& params;
  Shared<C>& shared;
  const int group;
  u32 tiles_done = 0;
  typename Pipeline<C::q_stages>::Cursor q_at;
  typename Pipeline<C::stages>::Cursor k_at, v_at;
  int key, first_key;  // KV tiles are taken downwards, from `key` to `first_key`

  LogitTransform<C> logits;
  RowSoftmax<C> rows;
  Fragment16x16 q[C::score_steps];
  int integers[count];
  float x[count], scale;  // the logits are `x` times `scale`
  TileScales scales = {};
  Weights<C> weights;
  Accumulators<C> acc, tile_acc;
  float sums[2], tile_sums[4];   // of the weights, where the tensor cores add them up
  Rescale pending_rescale = {};  // applied to `acc` when `tile_acc` is next added
};

}  // namespace jc::prefill
