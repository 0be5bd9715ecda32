// Load balancing: how finely to split the keys, and how many blocks start on each queue.
//
// One warp of every block works this out from the lengths alone, so all come to the same answer.
// Costs are in steps, the time that a block takes for one tile of keys.
#pragma once

#include "config.cuh"

namespace jc::prefill {

// The tiles of keys that some of a request's queries see.
struct KeyTiles {
  int first, count;
};

// One request of the batch, as the scheduler sees it.
template <class C>
struct Request {
  Lengths::Span q, kv;
  int q_tiles;

  // Past the batch's end it has no tile.
  INLINE Request(const Params& params, int index)
      : q(params.q.of(min(index, params.requests - 1))),
        kv(params.kv.of(min(index, params.requests - 1))) {
    const u32 queries = index < params.requests ? q.extent : 0;
    q_tiles = params.tile_queries.quotient(queries + params.tile_queries.value - 1);
  }

  // With one tile of queries, each key is read once and the request is bound by memory.
  INLINE Queue queue() const { return q_tiles == 1 ? memory_bound : compute_bound; }

  INLINE int position_of(int query) const { return query + kv.length - q.length; }

  INLINE KeyTiles keys_of(const Params& params, int q_tile) const {
    const int query = q_tile * params.tile_queries.value;
    const int last = min(query + int(params.tile_queries.value), q.length) - 1;
    const int begin = params.band.begin(position_of(query));
    const int end = params.band.end(position_of(last), kv.length);
    if (query > last || begin >= end) return {0, 0};
    const int first = u32(begin) / C::tile_kv;
    return {first, ceil_div(end, C::tile_kv) - first};
  }

  // Estimates of its work tiles' steps before any split: of the longest, and of one halfway.
  INLINE int most_steps(const Params& params) const {
    return q_tiles ? steps_over(params, kv.length) : 0;
  }

  INLINE int mean_steps(const Params& params) const {
    return steps_over(params, params.band.right ? kv.length : kv.length - q.length / 2);
  }

  static INLINE int steps_over(const Params& params, int keys) {
    return ceil_div(clamp(keys, 1, params.band.reach), C::tile_kv);
  }

  INLINE int parts(const Params& params, const Balance& balance) const {
    return parts_of(most_steps(params), balance.parts_per_step);
  }

  static INLINE int parts_of(int steps, float parts_per_step) {
    return max(__float2int_ru(fmaf(steps, parts_per_step, -1e-3f)), 1);
  }
};

template <class C>
class Balancer {
 public:
  INLINE explicit Balancer(const Params& params) : params(params) {}

  INLINE Balance run() {
    measure();
    Balance balance{};
    const float share = __fdividef(work[memory_bound] + work[compute_bound], gridDim.x);
    if (longest >= min_steps_to_split && longest > negligible_tail * share)
      balance.parts_per_step = best_split(share);
    if (balance.splits()) count_split_tiles(balance);
    balance.tiles[memory_bound] = tiles[memory_bound];
    balance.tiles[compute_bound] = tiles[compute_bound];

    // Both queues are served at once, so that memory and the tensor cores work side by side. The
    // memory-bound one gets less than its share: its short tiles then fill the launch's tail.
    const float fair = __fdividef(work[memory_bound], share + 1e-9f);
    const int wanted = __float2int_ru(memory_bound_pace * fair);
    balance.memory_blocks = clamp(max(min(wanted, tiles[memory_bound]),
                                      int(gridDim.x) - tiles[compute_bound]), 0, gridDim.x);
    return balance;
  }

 private:
  static constexpr int min_steps_to_split = 6;
  static constexpr float negligible_tail = 0.25f;  // of a block's share
  static constexpr float memory_bound_pace = 0.85f;
  // What a split costs: once, for each part of the longest row, and for each full tile of a part.
  static constexpr float merge_steps = 2.5f, steps_per_part = 0.04f, steps_per_partial_tile = 1.f;
  static constexpr float steps_per_work_tile = 0.3f;

  template <class Visit>
  INLINE void for_each_request(Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < params.requests; first += warp_size)
      visit(Request<C>(params, first + lane_id()));
  }

  template <class T>
  static INLINE void add(T (&sums)[2], Queue queue, T value) {
    sums[memory_bound] += queue == memory_bound ? value : 0;
    sums[compute_bound] += queue == compute_bound ? value : 0;
  }

  INLINE void measure() {
    for_each_request([&](const Request<C>& request) {
      const int count = request.q_tiles * params.packs;
      add(tiles, request.queue(), count);
      add(work, request.queue(), float(count) * request.mean_steps(params));
      longest = max(longest, request.most_steps(params));
    });
    longest = __reduce_max_sync(whole_warp, longest);
#pragma unroll
    for (int queue = 0; queue < 2; ++queue) {
      tiles[queue] = __reduce_add_sync(whole_warp, tiles[queue]);
      work[queue] = uniform(sum_of_lanes<1, warp_size>(work[queue]));
    }
  }

  INLINE void count_split_tiles(const Balance& balance) {
    int counts[2] = {};
    for_each_request([&](const Request<C>& request) {
      add(counts, request.queue(), request.q_tiles * params.packs * request.parts(params, balance));
    });
#pragma unroll
    for (int queue = 0; queue < 2; ++queue)
      tiles[queue] = __reduce_add_sync(whole_warp, counts[queue]);
  }

  // Each lane cuts the longest tile into another number of parts, and the others in proportion.
  // Returns the parts for each step with which the launch should end first; 0 for no split.
  INLINE float best_split(float share) const {
    const int spacing = __float2int_ru(__fdividef(longest, 24 * share));
    const int most_parts = min(1 + lane_id() * spacing, longest);
    const float parts_per_step = __fdividef(most_parts, longest);
    float count = 0, partials = 0, slowest = 0;

    for_each_request([&](const Request<C>& own) {
      const int own_steps = own.most_steps(params);
      const float own_tiles = own.q_tiles * params.packs;
      const float own_rows = float(own.q.extent) * params.heads;
      const u32 present = __ballot_sync(whole_warp, own.q_tiles > 0);
#pragma unroll 2
      for (int lane = 0; lane < warp_size - __clz(present); ++lane) {
        const int steps = __shfl_sync(whole_warp, own_steps, lane);
        const float parts = Request<C>::parts_of(steps, parts_per_step);
        const float rows = __shfl_sync(whole_warp, own_rows, lane);
        count += parts * __shfl_sync(whole_warp, own_tiles, lane);
        partials += parts > 1 ? parts * rows : 0;
        slowest = fmaxf(slowest, ceilf(__fdividef(steps, parts) - 1e-3f));
      }
    });

    // Tiles of one size run in waves. Tiles of many sizes leave half a tile's tail.
    const float in_waves = ceilf(__fdividef(count, gridDim.x) - 1e-4f) * slowest;
    const float overhead =
        count * steps_per_work_tile + partials * (steps_per_partial_tile / C::tile_q);
    float time = fminf(in_waves, fmaxf(share + slowest / 2, slowest));
    time += __fdividef(overhead, gridDim.x);
    if (partials) time += merge_steps + steps_per_part * most_parts;
    if (partials > params.max_partials) time = -lowest_float;

    // Positive floats are ordered as their bits are, and the lowest five then name the lane.
    const u32 best = __reduce_min_sync(whole_warp, __float_as_uint(time) & ~31u | lane_id());
    return __shfl_sync(whole_warp, partials ? parts_per_step : 0, best % warp_size);
  }

  const Params& params;
  int tiles[2] = {}, longest = 0;
  float work[2] = {};
};

}  // namespace jc::prefill
