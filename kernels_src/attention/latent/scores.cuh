// The score warpgroup: Q K' and the online softmax, whose weights it leaves in the tile.
//
// Q's latent channels stay in its registers. That makes room for the ring's third stage, and halves
// what these wgmmas read from shared memory.
#pragma once

#include "schedule.cuh"

namespace jc::latent {

template <class C>
class ScoreGroup {
  using T = typename C::Activation;
  static constexpr int count = tile_keys / 2;
  static constexpr int latent_steps = latent_channels / 16, rotated_steps = rotated_channels / 16;

 public:
  INLINE ScoreGroup(const Params& params, Shared& shared) : params(params), shared(shared) {}

  INLINE void run() {
    const bool schedules = warp_id() == value_threads / warp_size;
    MARK(0);
    if (schedules) start_schedule<C>(params, shared);
    // The schedule keeps two segments ahead, as the ring may.
    for (u32 ahead = 0;; ++ahead) {
      if (schedules) schedule_segment<C>(batch_of(params), shared, ahead);
      if (ahead == 0) MARK(2);
      hand_over(ahead, ahead < stages);  // empty, to be filled for the first time
      if (ahead < 2) continue;

      const u32 number = ahead - 2;
      scale = uniform(params.scale.get() * params.cache.scale.get() * log2_e);
      shared.ring.wait(cursor);
      const Segment& segment = shared.segment(number % 5);
      const int tiles = uniform(segment.tiles);
      if (tiles) take_queries();
      report_softmax();
      hand_over(cursor.next().stage);
      if (!tiles) return;
      if (number == 0) MARK(3);
      attend(segment, tiles);
      __syncwarp();  // or ptxas takes the loop for divergent, and uses no uniform registers in it
    }
  }

 private:
  static INLINE void hand_over(int stage, bool condition = true) {
    named_arrive_if(condition, handover_barrier + stage, threads);
  }

  INLINE void take_queries() {
    const Tile& tile = shared.tiles[cursor.stage];
#pragma unroll
    for (int s = 0; s < rotated_steps; ++s)
      store_fragment(thread.fragment_address(shared.q_rotated, s),
                     load_fragment(thread.fragment_address(tile, latent_steps + s)));
    store_fragment(thread.fragment_address(shared.q_rest, 0),
                   load_fragment(thread.fragment_address(tile, register_steps)));
#pragma unroll
    for (int s = 0; s < register_steps; ++s) q[s] = load_fragment(thread.fragment_address(tile, s));
    fence_proxy_async();
    ScoreBarrier::sync();
  }

  // Of the segment before.
  INLINE void report_softmax() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const OnlineSoftmax total{softmax[r].max, sum_of_lanes<1, 4>(softmax[r].sum)};
      if (fragment_column() == 0) shared.finished(cursor.stage, thread.row(r)) = total;
    }
    __syncwarp();
  }

  // A tile's weights are held back until the next tile's scores are under way. Their product with V
  // then keeps the tensor cores busy during that tile's softmax.
  INLINE void attend(const Segment& segment, int tiles) {
    // Unused rows get weights of zero: power limits the clock, and zeros take little.
#pragma unroll
    for (int r = 0; r < 2; ++r)
      softmax[r] = {thread.row(r) < segment.rows ? lowest_float : -lowest_float, 0};
    int key = uniform(segment.first_key), held = -1;
    const int seen_by_all = uniform(params.heads.quotient(segment.first_row) + segment.diagonal);
#pragma unroll 1
    for (; tiles > 0; --tiles, key += tile_keys) {
      const bool is_late = HANDOVER < 0 || !__all_sync(whole_warp, is_complete(shared.ring.full[cursor.stage], cursor.phase));
      hand_over(held, held >= 0 && is_late);
      shared.ring.wait(cursor);
      fence_proxy_async();  // for the rows that lanes wrote, and not TMA
      multiply(held, held >= 0 && !is_late);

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

  INLINE void multiply(int held, bool hands_over) {
    const auto keys = shared.tiles[cursor.stage].descriptor();
    const Descriptor rest(shared.q_rest);
    const Descriptor rotated(shared.q_rotated);
#pragma unroll
    for (float& logit : x) asm volatile("" : "=f"(logit));
    wgmma_fence();
#pragma unroll
    for (int s = 0; s < latent_steps + rotated_steps; ++s) {
      if (s < register_steps) wgmma<T>(x, q[s], keys.columns(s), s);
      else if (s < latent_steps) wgmma<T>(x, rest.columns(0), keys.columns(s), true);
      else wgmma<T>(x, rotated.columns(s - latent_steps), keys.columns(s), true);
      if (s == HANDOVER && s < 35) hand_over(held, hands_over);
    }
    wgmma_commit();
    if (HANDOVER == 35) hand_over(held, hands_over);
    wgmma_wait<0>(x);
  }

  INLINE void mask(const Segment& segment, int key, u64 present) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = params.heads.quotient(segment.first_row + thread.row(r));
      const int seen = max(token + segment.diagonal - key, 0);
      const u64 kept = (seen < tile_keys ? present & ~(~0ull << seen) : present) >> fragment_column();
#pragma unroll
      for (int i = 0; i < count; ++i)
        if (row_half_of(i) == r && !(kept >> column_of(i) & 1)) x[i] = minus_infinity();
    }
  }

  // Any maximum gives the right result while the weights do not overflow. So unless the caller wants
  // to know it, one is raised only when it is far behind, and most tiles rescale nothing.
  INLINE void raise_maxima() {
#ifdef TRACE
    const float slack = SLACK;
#else
    const float slack = params.stats ? 0 : SLACK;
#endif
    float largest[2][2] = {{x[0], x[1]}, {x[2], x[3]}};
#pragma unroll
    for (int i = 4; i < count; ++i)
      largest[row_half_of(i)][i % 2] = fmaxf(largest[row_half_of(i)][i % 2], x[i]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float maximum = max_of_lanes<1, 4>(fmaxf(largest[r][0], largest[r][1]));
      const float factor = softmax[r].raise(maximum > softmax[r].max + slack ? maximum : lowest_float);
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
      store_fragment(thread.fragment_address(shared.tiles[cursor.stage], latent_steps + s),
                     {two(0), two(2), two(4), two(6)});
    }
    fence_proxy_async();
  }

  const Params& params;
  Shared& shared;
  const Thread thread;
  Ring::Cursor cursor;
  float scale;
  Fragment16x16 q[register_steps];
  float x[count];
  OnlineSoftmax softmax[2] = {};  // the sums are this lane's part of its two rows'
};

}  // namespace jc::latent
