// The dynamic tile scheduler: blocks take work tiles from two queues as they come free.
//
// A queue's order is by request; then by sections of heads whose K and V fit in L2 together; then
// from the last queries, which see the most keys, to the first. So it ends on its shortest tiles.
#pragma once

#include "balance.cuh"

namespace jc::prefill {

// One warp of each block makes one of these for each tile.
template <class C>
class Scheduler {
 public:
  INLINE Scheduler(const Params& params, const Balance& balance, Progress& progress)
      : params(params), balance(balance), saved(progress), at(progress) {}

  // Describes the block's next work tile. False when there is none left.
  INLINE bool next(WorkTile& work) {
    const int tile_index = take();
    if (tile_index >= 0) describe(work, tile_index);
    at.tiles_taken += tile_index >= 0;
    __syncwarp();
    if (lane_id() == 0) {
      saved = at;
      if (tile_index >= 0) read_scales(work); else work.warpgroups = 0;
    }
    __syncwarp();
    return tile_index >= 0;
  }

 private:
  static constexpr u32 section_tiles = (16 << 20) / C::tile_bytes;

  // Returns an index into the block's queue, which changes once it is empty; or -1 if both are.
  //
  // A block's first tile follows from its own index, which saves an atomic's latency. Not so with
  // splits: blocks then wait for each other's tiles, so only a running block may own one.
  INLINE int take() {
    while (at.queues_done < 2) {
      const int count = balance.tiles[at.queue];
      const int first_block = at.queue == memory_bound ? 0 : balance.memory_blocks;
      const int stop_block = at.queue == memory_bound ? balance.memory_blocks : gridDim.x;
      const int given = balance.splits() ? 0 : stop_block - first_block;
      int index = count;
      if (!balance.splits() && !at.tiles_taken && !at.queues_done)
        index = blockIdx.x - first_block;
      else if (given < count)
        index = given + uniform(lane_id() ? 0 : atomicAdd(&params.counters->taken[at.queue], 1));
      if (index < count) return index;
      const Queue other = at.queue == memory_bound ? compute_bound : memory_bound;
      at = {other, at.queues_done + 1, at.tiles_taken};
    }
    return -1;
  }

  // Searches on through the requests, one for each lane. The lane that has the tile describes it.
  INLINE void describe(WorkTile& work, int tile_index) {
    for (int passed = warp_size; passed == warp_size; at.request += passed) {
      const Request<C> request(params, at.request + lane_id());
      const int parts = request.parts(params, balance);
      const int tiles = request.queue() == at.queue ? request.q_tiles * params.packs * parts : 0;
      const int stop = at.tiles_before + warp_inclusive_sum(tiles);
      passed = __popc(__ballot_sync(whole_warp, stop <= tile_index));
      if (passed) at.tiles_before = __shfl_sync(whole_warp, stop, passed - 1);

      // The scratch holds the split requests' rows in their order.
      const int partials = parts > 1 ? request.q.extent * params.heads * parts : 0;
      at.partials_before += __reduce_add_sync(whole_warp, lane_id() < passed ? partials : 0);
      if (lane_id() == passed) {
        work.request = at.request + lane_id();
        work.q = request.q;
        work.kv_start = request.kv.start;
        place(work, request, tile_index - (stop - tiles), parts);
      }
    }
  }

  INLINE void place(WorkTile& work, const Request<C>& request, u32 number, u32 parts) const {
    const u32 q_tiles = request.q_tiles;
    const u32 packs_in_group = params.pack.quotient(params.group_size.value);
    const u32 part = parts > 1 ? number % parts : 0;
    if (parts > 1) number /= parts;
    work.parts = parts;
    work.first_partial = at.partials_before + part;
    u32 pack = number, q_tile = 0;
    if (q_tiles > 1) {
      const u32 kv_tiles = u32(request.kv.length) / C::tile_kv;
      u32 first_pack = 0, packs = params.packs;
      if (kv_tiles * params.group_size.quotient(params.heads) > section_tiles) {
        const u32 fit = max(section_tiles / kv_tiles, 1) * packs_in_group;
        first_pack = number / (q_tiles * fit) * fit;
        packs = min(fit, packs - first_pack);
        number -= first_pack * q_tiles;
      }
      pack = first_pack + number % packs;
      q_tile = q_tiles - 1 - number / packs;
    }
    work.head = pack * params.pack.value;
    work.kv_head = params.group_size.quotient(work.head);
    work.has_keys_alone = q_tiles == 1 && packs_in_group == 1;
    work.key_policy = work.has_keys_alone ? evict_first() : evict_normal();
    work.first_query = q_tile * params.tile_queries.value;
    const u32 queries = min(request.q.extent - work.first_query, params.tile_queries.value);
    work.rows = queries * params.pack.value;
    // A decode, for one, has rows only for the first warpgroup. The tiles of a split request all
    // keep one pace, so that they find each other's keys in L2.
    const bool takes_all = C::divides_channels || (q_tiles > 1 && parts > 1);
    work.warpgroups = takes_all ? C::consumers : ceil_div(work.rows, warpgroup_rows);
    work.first_position = request.position_of(work.first_query);

    KeyTiles keys = request.keys_of(params, q_tile);
    if (parts > 1) {
      const u32 each = keys.count / parts, spare = keys.count % parts;
      keys = {int(keys.first + part * each + min(part, spare)), int(each + (part < spare))};
    }
    // A work tile that sees nothing gets one KV tile of no valid key, and so writes zeros.
    work.valid_begin = params.band.begin(request.position_of(0));
    work.valid_end = keys.count ? request.kv.length : 0;
    work.first_key = keys.count ? keys.first * C::tile_kv : 0;
    work.last_key = keys.count ? (keys.first + keys.count - 1) * C::tile_kv : 0;
  }

  INLINE void read_scales(WorkTile& work) const {
    float logit_scale = params.scale.get() * log2_e, out_scale = params.out_scale.get();
    if constexpr (!C::block_scales) {
      logit_scale *= params.q_scale.of_head(work.kv_head) * params.k_scale.of_head(work.kv_head);
      out_scale *= params.v_scale.of_head(work.kv_head);
    }
    work.logit_scale = logit_scale;
    work.out_scale = out_scale;
  }

  const Params& params;
  const Balance& balance;
  Progress& saved;
  Progress at;
};

// One thread of each block calls this, once the block has done with the counters.
INLINE void leave(Counters& counters) {
  if (arrive_last(&counters.exited, gridDim.x))
    counters.taken[0] = counters.taken[1] = counters.finished = 0;
}

// Hands the next work tile to the block's other warps. False when there is none left.
template <class C>
INLINE bool schedule_next(const Params& params, Shared<C>& shared) {
  const auto at = shared.work_ring.after(shared.progress.tiles_taken);
  Barrier& described = shared.work_ring.acquire(at);
  const bool found =
      Scheduler<C>(params, shared.balance, shared.progress).next(shared.work_tiles[at.stage]);
  described.arrive();
  if (!found && lane_id() == 0 && !shared.balance.splits()) leave(*params.counters);
  return __any_sync(whole_warp, found);  // the vote tells ptxas that this is uniform
}

// A tile is taken as late as can be, so that it goes to the block that comes free first.
template <class C>
INLINE void schedule(const Params& params, Shared<C>& shared) {
  for (u32 phase = 0; schedule_next(params, shared); phase ^= 1) shared.work_wanted.wait(phase);
}

}  // namespace jc::prefill
