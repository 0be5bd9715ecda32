// Split-KV scheduling: divides a batch over the clusters of a fixed grid, on the device.
//
// A work tile is as many of a request's rows as a cluster has. The key tiles of all work tiles are
// numbered in order, and cut into equal shares, which go to the clusters in turn. One warp of every
// block works the same schedule out for itself.
#pragma once

#include "config.cuh"

namespace jc::latent {

// The key tiles of a work tile that fall to this cluster, and this block's rows of it.
struct Segment {
  int request;
  int first_row, rows;
  int first_key, stop_key;
  int tiles;        // none: the block's work is done
  int diagonal;     // the causal rule: token t sees the keys below t + diagonal
  u16 part, parts;  // its place among the work tile's segments
};

// How the batch's key tiles are divided. Costs are in the time of one.
struct Shares {
  static constexpr int segment_cost = 1;  // of loading Q and storing the result

  int size;
  // Where not 0, every work tile counts as this many key tiles. That is a multiple of `size`, so
  // that no share holds parts of two.
  int pitch;

  INLINE int extent(int key_tiles) const { return pitch ? pitch : key_tiles + segment_cost; }
  INLINE bool may_split() const { return size != pitch; }
};

// How far a block has come in its shares.
struct Progress {
  int position, stop;  // in key tiles of the whole batch
  RaggedCursor request;
};

// What the schedule follows from.
struct Batch {
  Lengths q, kv;
  int requests, heads;
};

INLINE Batch batch_of(const Params& params) {
  return {params.q, params.kv, params.requests, int(params.heads.value)};
}

template <class C>
struct Request {
  static constexpr int work_rows = C::cluster * tile_rows;
  int first_token, queries, length;
  int work_tiles, key_tiles;

  // One with no keys has a tile all the same, which gives its rows their zeros.
  INLINE Request(Batch batch, int index) {
    const Lengths::Span q = batch.q.of(index);
    first_token = q.row + q.start;
    queries = q.length;
    length = batch.kv.of(index).length;
    work_tiles = ceil_div(queries * batch.heads, work_rows);
    key_tiles = max(ceil_div(length, tile_keys), 1);
  }
};

// Returns the best of three: whole work tiles, the same number of parts of each, or even shares.
template <class C>
INLINE Shares choose_shares(Batch batch) {
  constexpr int merge_cost = 3, min_share = 2;
  int count = 0, total = 0, longest = 1;
#pragma unroll 4
  for (int index = lane_id(); index < batch.requests; index += warp_size) {
    const Request<C> request(batch, index);
    count += request.work_tiles;
    total += request.work_tiles * (request.key_tiles + Shares::segment_cost);
    longest = max(longest, request.work_tiles ? request.key_tiles : 0);
  }
  count = max(__reduce_add_sync(whole_warp, count), 1);
  total = __reduce_add_sync(whole_warp, total);
  longest = __reduce_max_sync(whole_warp, longest);

  const u32 clusters = gridDim.x / C::cluster, parts = max(clusters / count, 1);
  const int part = max(ceil_div(longest, parts), min_share);
  const int even = max(ceil_div(total, clusters), min_share);
  const int waves = ceil_div(count, clusters);

  const int whole_time = waves * (longest + Shares::segment_cost);
  const int parts_time = waves * (part + Shares::segment_cost) + merge_cost;
  // With even shares, a request's work tiles no longer read its keys at the same time.
  const int even_time = even + even / 32 + Shares::segment_cost + merge_cost;
  if (whole_time <= min(parts_time, even_time)) return {longest, longest};
  return parts_time <= even_time ? Shares{part, int(parts) * part} : Shares{even, 0};
}

template <class C>
INLINE Segment next_segment(Batch batch, Shares shares, Progress& progress) {
  for (auto& [position, stop, cursor] = progress;;) {
    if (position >= stop) {
      position = stop + (gridDim.x / C::cluster - 1) * shares.size;
      stop = position + shares.size;
    }
    cursor.seek(position, batch.requests, [&](int index) {
      const Request<C> request(batch, index);
      return request.work_tiles * shares.extent(request.key_tiles);
    });
    if (cursor.index >= batch.requests) return {};

    const Request<C> request(batch, cursor.index);
    const u32 extent = shares.extent(request.key_tiles);
    const int work_tile = (position - cursor.start) / extent;
    const int start = cursor.start + work_tile * extent, first_tile = position - start;
    position = start + extent;
    if (first_tile >= request.key_tiles) continue;

    const int stop_tile = min(request.key_tiles, stop - start);
    const int rows_before = (work_tile * C::cluster + blockIdx.x % C::cluster) * tile_rows;
    const int parts_before = ceil_div(first_tile, shares.size);
    const int parts_after = ceil_div(request.key_tiles - stop_tile, shares.size);
    return {cursor.index,
            request.first_token * batch.heads + rows_before,
            clamp(request.queries * batch.heads - rows_before, 0, tile_rows),
            first_tile * tile_keys,
            min(stop_tile * tile_keys, request.length),
            stop_tile - first_tile,
            request.length - request.queries - request.first_token + 1,
            u16(parts_before),
            u16(parts_before + 1 + parts_after)};
  }
}

// One warp calls these two, with their state in shared memory.
template <class C>
INLINE void start_schedule(const Params& params, Shares& shares, Progress& progress) {
  const Shares chosen = choose_shares<C>(batch_of(params));
  if (lane_id() == 0) {
    const int position = blockIdx.x / C::cluster * chosen.size;
    shares = chosen;
    progress = {position, position + chosen.size};
    if (chosen.may_split()) atomicAdd(&params.counters->started, 1);
  }
  __syncwarp();
}

// If its loops are inlined, ptxas uses no uniform registers in the loop around them, and spills.
template <class C>
__device__ __noinline__ void schedule_next(Batch batch, const Shares& shares, Progress& progress,
                                           Segment& segment) {
  Progress advanced = progress;
  const Segment next = next_segment<C>(batch, shares, advanced);
  __syncwarp();
  if (lane_id() == 0) {
    progress = advanced;
    segment = next;
  }
  __syncwarp();
}

}  // namespace jc::latent
