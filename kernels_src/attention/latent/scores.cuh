// The score warpgroup: Q K' and the online softmax, whose weights it leaves in the tile.
//
// Most of Q stays in its registers. That makes room for the ring's third stage, and halves what
// these wgmmas read from shared memory. Its first warp also keeps the schedule.
#pragma once

#include "shared.cuh"

namespace jc::latent {

template <class C>
class ScoreGroup {
  using T = typename C::Activation;
  static constexpr int count = tile_keys / 2;
  static constexpr int latent_steps = latent_channels / 16, rotated_steps = rotated_channels / 16;
  // How far a logit may be above its row's maximum, in powers of two, before that is raised.
  static constexpr float max_excess = 8;

 public:
  INLINE ScoreGroup(const Params& params, Shared& shared) : params(params), shared(shared) {}

  INLINE void run() {
    const bool schedules = warp_id() == value_threads / warp_size;
    if (schedules) start_schedule<C>(params, shared.shares, shared.progress);
    for (u32 ahead = 0;; ++ahead) {
      Segment& later = shared.segments.at[ahead % SegmentRing::size];
      if (schedules) schedule_next<C>(batch_of(params), shared.shares, shared.progress, later);
      hand_over_if(ahead < stages, ahead);  // empty, to be filled for the first time
      if (ahead < SegmentRing::lead) continue;

      const Segment& segment = shared.segments.at[(ahead - SegmentRing::lead) % SegmentRing::size];
      scale = uniform(params.scale.get() * params.cache.scale.get() * log2_e);
      shared.full[cursor.stage].wait(cursor.phase);
      const int tiles = uniform(segment.tiles);
      if (tiles) take_queries();
      report_last_softmax();
      hand_over(cursor.next().stage);
      if (!tiles) return;
      attend(segment, tiles);
      __syncwarp();  // or ptxas takes the loop for divergent, and uses no uniform registers in it
    }
  }

 private:
  static INLINE void hand_over(int stage) { named_arrive(handover_barrier + stage, threads); }

  static INLINE void hand_over_if(bool condition, int stage) {
    named_arrive_if(condition, handover_barrier + stage, threads);
  }

  INLINE void take_queries() {
    const auto fragment = [&](int step) {
      return load_fragment(thread.fragment_address(shared.tiles[cursor.stage], step));
    };
#pragma unroll
    for (int s = 0; s < rotated_steps; ++s)
      store_fragment(thread.fragment_address(shared.q_rotated, s), fragment(latent_steps + s));
    store_fragment(thread.fragment_address(shared.q_rest, 0), fragment(register_steps));
#pragma unroll
    for (int s = 0; s < register_steps; ++s) q[s] = fragment(s);
    fence_proxy_async();
    ScoreBarrier::sync();
  }

  INLINE void report_last_softmax() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const OnlineSoftmax total{softmax[r].max, sum_of_lanes<1, 4>(softmax[r].sum)};
      if (fragment_column() == 0) shared.finished(cursor.stage, thread.row(r)) = total;
    }
    __syncwarp();
  }

  // A tile's weights are held back until the next tile's scores are under way, unless that tile is
  // late. Their product with V then keeps the tensor cores busy during the next softmax.
  INLINE void attend(const Segment& segment, int tiles) {
    // Unused rows get weights of zero: power limits the clock, and zeros take little.
#pragma unroll
    for (int r = 0; r < 2; ++r)
      softmax[r] = {thread.row(r) < segment.rows ? lowest_float : -lowest_float, 0};
    int key = uniform(segment.first_key), held = -1;
    const int seen_by_all = uniform(params.heads.quotient(segment.first_row) + segment.diagonal);

#pragma unroll 1
    for (; tiles > 0; --tiles, key += tile_keys) {
      Barrier& full = shared.full[cursor.stage];
      const bool is_late = !__all_sync(whole_warp, full.is_complete(cursor.phase));
      hand_over_if(held >= 0 && is_late, held);
      full.wait(cursor.phase);
      fence_proxy_async();  // for the rows that lanes wrote, and not TMA
      start_scores();
      hand_over_if(held >= 0 && !is_late, held);
      wgmma_wait<0>(x);

      const u64 present = *reinterpret_cast<const u64*>(shared.present[cursor.stage]);
#pragma unroll
      for (float& logit : x) logit = __fmul_rn(logit, scale);
      if (__any_sync(whole_warp, ~present || key + tile_keys > seen_by_all))
        mask(segment, key, present);
      raise_maxima();
      store_weights();
      held = cursor.next().stage;
    }
    hand_over(held);
  }

  INLINE void start_scores() {
    const auto keys = shared.tiles[cursor.stage].descriptor();
    const Descriptor rest(shared.q_rest);
    const Descriptor rotated(shared.q_rotated);
#pragma unroll
    for (float& logit : x) asm volatile("" : "=f"(logit));  // the last tile's need not be kept
    wgmma_fence();
#pragma unroll
    for (int s = 0; s < register_steps; ++s) wgmma<T>(x, q[s], keys.columns(s), s);
    wgmma<T>(x, rest.columns(0), keys.columns(register_steps), true);
#pragma unroll
    for (int s = 0; s < rotated_steps; ++s)
      wgmma<T>(x, rotated.columns(s), keys.columns(latent_steps + s), true);
    wgmma_commit();
  }

  INLINE void mask(const Segment& segment, int key, u64 present) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = params.heads.quotient(segment.first_row + thread.row(r));
      const int seen = max(token + segment.diagonal - key, 0);
      const u64 of_row = seen < tile_keys ? present & ~(~0ull << seen) : present;
      const u64 kept = of_row >> fragment_column();
#pragma unroll
      for (int i = 0; i < count; ++i)
        if (row_half_of(i) == r && !(kept >> column_of(i) & 1)) x[i] = minus_infinity();
    }
  }

  // Any maximum gives the right result while the weights do not overflow. So unless the caller
  // wants to know it, one is raised only when it is far behind, and most tiles rescale nothing.
  INLINE void raise_maxima() {
    const float excess = params.stats ? 0 : max_excess;
    float largest[2][2] = {{x[0], x[1]}, {x[2], x[3]}};
#pragma unroll
    for (int i = 4; i < count; ++i)
      largest[row_half_of(i)][i % 2] = fmaxf(largest[row_half_of(i)][i % 2], x[i]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float maximum = max_of_lanes<1, 4>(fmaxf(largest[r][0], largest[r][1]));
      const bool is_behind = maximum - softmax[r].max > excess;
      const float factor = softmax[r].raise(is_behind ? maximum : lowest_float);
      if (fragment_column() == 0) shared.rescale[cursor.stage][thread.row(r)] = factor;
    }
  }

  INLINE void store_weights() {
    ScoreBarrier::sync();  // every warp has read the channels that these replace
#pragma unroll
    for (int s = 0; s < tile_keys / 16; ++s) {
      const auto two = [&](int i) {
        OnlineSoftmax& own = softmax[row_half_of(i)];
        const float first = own.add(x[8 * s + i]), second = own.add(x[8 * s + i + 1]);
        return pack<T>(first, second);
      };
      store_fragment(thread.fragment_address(shared.tiles[cursor.stage], s, rotated_slab),
                     {two(0), two(2), two(4), two(6)});
    }
    fence_proxy_async();
  }

  const Params& params;
  Shared& shared;
  const Thread thread;
  Cursor cursor;
  float scale;
  Fragment16x16 q[register_steps];
  float x[count];                 // a tile's scores, and then its logits
  OnlineSoftmax softmax[2] = {};  // of two rows; the sums are this lane's part
};

}  // namespace jc::latent
