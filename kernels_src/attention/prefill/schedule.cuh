// The dynamic tile scheduler: blocks take work tiles from two queues as they come free.
//
// A queue's order is by request; then by sections of heads whose K and V fit in L2 together; then
// from the last queries, which see the most keys, to the first. So it ends on its shortest tiles.
#pragma once

#include "balance.cuh"

namespace jc::prefill {

// One warp of each block has this.
template <class C>
class Scheduler {
 public:
  INLINE Scheduler(const Params& params, Balance& balance)
      : params(params),
        balance(balance),
        queue(blockIdx.x < balance.memory_blocks ? memory_bound : compute_bound) {}

  // Lane 0 describes the block's next work tile. False when there is none left.
  INLINE bool next(WorkTile& work) {
    const int tile_index = take();
    if (tile_index >= 0) {
      cursor.seek(tile_index, params.requests, [&](int r) { return tiles_of(r); });
      describe(work, tile_index - cursor.start);
    } else if (lane_id() == 0) {
      work.request = -1;
    }
    __syncwarp();
    return tile_index >= 0;
  }

 private:
  static constexpr u32 section_tiles = (16 << 20) / C::tile_bytes;

  // Returns an index into `queue`, which it changes once that is empty; or -1 if both are.
  //
  // A block's first tile follows from its own index, which saves an atomic's latency. Not so with
  // splits: blocks then wait for each other's tiles, so only a running block may own one.
  INLINE int take() {
    for (; queues_left; --queues_left) {
      const int memory_blocks = balance.memory_blocks, count = balance.tiles[queue];
      const int given = balance.parts_per_step ? 0
                        : queue == memory_bound ? memory_blocks
                                                : gridDim.x - memory_blocks;
      int index = count;
      if (is_first && !balance.parts_per_step)
        index = blockIdx.x - (queue == memory_bound ? 0 : memory_blocks);
      else if (given < count)
        index = given + uniform(lane_id() ? 0 : atomicAdd(&params.counters->taken[queue], 1));
      is_first = false;
      if (index < count) return index;
      queue = queue == memory_bound ? compute_bound : memory_bound;
      cursor = {};
    }
    return -1;
  }

  INLINE int tiles_of(int index) const {
    const Request<C> request(params, index);
    if (request.queue() != queue) return 0;
    return request.q_tiles * params.packs * request.parts(params, balance.parts_per_step);
  }

  // The scratch holds the split requests' rows in their order.
  INLINE int partials_before(int index) const {
    int sum = 0;
#pragma unroll 1
    for (int r = lane_id(); r < index; r += warp_size) {
      const Request<C> request(params, r);
      sum += request.partials(params, request.parts(params, balance.parts_per_step));
    }
    return __reduce_add_sync(whole_warp, sum);
  }

  INLINE void describe(WorkTile& work, u32 number) {
    const Request<C> request(params, cursor.index);
    const u32 parts = request.parts(params, balance.parts_per_step);
    u32 part = 0;
    if (parts > 1) {
      part = number % parts;
      number /= parts;
    }
    if (lane_id() == 0) {
      ++balance.tiles_taken;
      work.request = cursor.index;
      work.parts = parts;
      place(work, request, number, part, parts);
    }
    if (parts > 1) {
      const int first_partial = partials_before(cursor.index) + part;
      if (lane_id() == 0) work.first_partial = first_partial;
    }
  }

  INLINE void place(WorkTile& work, const Request<C>& request, u32 number, u32 part,
                    u32 parts) const {
    const u32 q_tiles = request.q_tiles, packs_in_group = params.pack.quotient(params.group_size.value);
    u32 pack = number, q_tile = 0;
    if (q_tiles > 1) {
      const u32 fit = max(section_tiles / max(request.kv.length / C::tile_kv, 1), 1) * packs_in_group;
      const u32 first_pack = number / q_tiles / fit * fit;
      const u32 packs = min(fit, params.packs - first_pack);
      number -= first_pack * q_tiles;
      pack = first_pack + number % packs;
      q_tile = q_tiles - 1 - number / packs;
    }
    work.head = pack * params.pack.value;
    work.kv_head = params.group_size.quotient(work.head);
    work.reads_keys_once = q_tiles == 1 && packs_in_group == 1;
    work.q = request.q;
    work.kv_start = request.kv.start;
    work.first_query = q_tile * params.tile_queries.value;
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

    work.logit_scale = params.scale.get() * log2_e;
    work.out_scale = params.out_scale.get();
    if constexpr (!C::block_scales) {
      work.logit_scale *= params.q_scale.of_head(work.kv_head) * params.k_scale.of_head(work.kv_head);
      work.out_scale *= params.v_scale.of_head(work.kv_head);
    }
  }

  const Params& params;
  Balance& balance;
  Queue queue;
  int queues_left = 2;
  bool is_first = true;
  RaggedCursor cursor;
};

// One thread of each block calls this, once the block has done with the counters.
INLINE void leave(Counters& counters) {
  if (arrive_last(&counters.exited, gridDim.x))
    counters.taken[0] = counters.taken[1] = counters.finished = 0;
}

}  // namespace jc::prefill
