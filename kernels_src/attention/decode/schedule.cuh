// Split-KV scheduling: divides a batch's KV tiles evenly over a fixed grid, on the device.
//
// All requests' tiles are numbered in order, and each row of the grid takes an equal share. The
// grid's columns are the KV heads, so the heads of a page are read at about the same time.
#pragma once

#include "../../common/ragged.cuh"
#include "history.cuh"
#include "rows.cuh"

namespace jc::decode {

// The tiles of one request that fall to this block.
template <class C>
struct Segment {
  Request request;
  History<C> history;
  int first_tile, stop_tile;
  int first_block, blocks;  // the rows of the grid that share the request

  template <class Visit>
  INLINE void for_each_range(Visit visit) const {
    history.for_each_range(first_tile, stop_tile, visit);
  }
};

// Every warp works the same schedule out for itself, so they need not communicate.
template <class C>
class Schedule {
 public:
  INLINE Schedule(const Params& params, Column<C> column) : params(params), column(column) {
    int total = 0, longest = 0;
#pragma unroll 4
    for (int r = lane_id(); r < params.requests; r += warp_size) {
      const int tiles = tiles_of(r);
      total += tiles;
      longest = max(longest, tiles);
    }
    total = __reduce_add_sync(whole_warp, total);
    longest = __reduce_max_sync(whole_warp, longest);

    share = max(ceil_div(total, gridDim.y), min_share(longest));
    position = blockIdx.y * share;
    stop = min(total, position + share);
    if (!done()) cursor.seek(position, params.requests, [&](int r) { return tiles_of(r); });
  }

  INLINE bool done() const { return position >= stop; }

  INLINE Segment<C> next() {
    const Request current = request_at(cursor.index++);
    const History<C> history(params, current);
    const int start = cursor.start, first_tile = position - start, first_block = start / share;
    cursor.start += history.tiles();
    position = min(cursor.start, stop);
    const int blocks = (cursor.start - 1) / share - first_block + 1;
    return {current, history, first_tile, position - start, first_block, blocks};
  }

 private:
  // A request with too few drafts to reach this column is as good as empty.
  INLINE Request request_at(int index) const {
    Request found = Request::at(params, index, C::drafts);
    if (C::drafts && !column.rows_for(params, found.q_len)) found.length = 0;
    return found;
  }

  INLINE int tiles_of(int index) const { return History<C>(params, request_at(index)).tiles(); }

  // A request of n tiles in shares of s takes s tile times to read, and then one block merges n / s
  // partial results. The sum is least where s grows as the root of n.
  static INLINE int min_share(int tiles) {
    constexpr float merge_cost = 0.015f * C::rows;  // of one partial result, in tile times
    const float square = tiles * merge_cost;
    return __float2int_ru(square * rsqrtf(square));
  }

  const Params& params;
  const Column<C> column;
  int share, position, stop;  // in tiles of the whole batch
  RaggedCursor cursor;
};

}  // namespace jc::decode
