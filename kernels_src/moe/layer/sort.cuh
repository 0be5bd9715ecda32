// A stable counting sort of the pairs by expert.
//
// A block places one pair for each of its threads. It counts all of the pairs itself, so that the
// blocks need not wait for each other.
#pragma once

#include "../gemm/params.cuh"
#include "routing.cuh"

namespace jc::moe {

constexpr int sort_threads = 1024;

struct SortParams {
  Routing routing;
  int* route_map;      // each row's token
  float* row_weights;  // null unless the weight goes on the input
  gemm::Band* bands;   // each row tile's
  int* row_tiles;
  u32* counters;  // the GEMMs', which are cleared here
  int counter_count;
  int token_tile, tile_height;  // powers of two
};

class Sort {
  static constexpr int warps = sort_threads / warp_size, experts = gemm::max_experts;

 public:
  INLINE void clear() {
    static_assert(sizeof(in_warp) == sort_threads * sizeof(uint4) && experts < sort_threads);
    reinterpret_cast<uint4*>(in_warp)[threadIdx.x] = {};
    if (threadIdx.x < experts) earlier[threadIdx.x] = others[threadIdx.x] = 0;
    __syncthreads();
  }

  template <class T>
  INLINE void run(const SortParams& params) {
    const Routing& routing = params.routing;
    const int pair = blockIdx.x * sort_threads + threadIdx.x, warp = threadIdx.x / warp_size;
    const int expert = pair < routing.pairs ? routing.local_index(routing.expert_of(pair)) : -1;
#pragma unroll 1
    for (int i = threadIdx.x; blockIdx.x == 0 && i < params.counter_count; i += sort_threads)
      params.counters[i] = 0;
    int rank = 0;
    if (pair - lane_id() < routing.pairs) {
      const u32 alike = lanes_with(expert);
      rank = __popc(alike & (1u << lane_id()) - 1);
      if (expert >= 0 && rank == 0) {
        in_warp[expert][warp] = __popc(alike);
        atomicAdd(&others[expert], __popc(alike));
      }
    }
    count_other_blocks(routing);
    __syncthreads();
    place_experts(params);

    if (pair >= routing.pairs) return;
    if (expert < 0) {
      routing.row_of_pair[pair] = -1;
      return;
    }
    const int row = earlier[expert] + count_earlier_warps(expert, warp) + rank;
    routing.row_of_pair[pair] = row;
    params.route_map[row] = pair / routing.top_k;
    if (params.row_weights) params.row_weights[row] = routing.weight_of<T>(pair);
  }

 private:
  // As __match_any_sync, whose time grows with the number of different values.
  static INLINE u32 lanes_with(int expert) {
    u32 lanes = whole_warp;
#pragma unroll
    for (int bit = 1; bit <= experts; bit *= 2)
      lanes &= __ballot_sync(whole_warp, expert & bit) ^ (expert & bit ? 0 : whole_warp);
    return lanes;
  }

  INLINE int count_earlier_warps(int expert, int warp) const {
    const u32* fours = reinterpret_cast<const u32*>(in_warp[expert]);
    u32 count = __dp4a(fours[warp / 4], 0x00010101u >> 24 - warp % 4 * 8, 0u);
#pragma unroll
    for (int i = 0; i < warps / 4 - 1; ++i)
      if (i < warp / 4) count = __dp4a(fours[i], 0x01010101u, count);
    return count;
  }

  INLINE void count_other_blocks(const Routing& routing) {
    const int first = blockIdx.x * sort_threads;
    count_pairs(routing, 0, first, earlier);
    count_pairs(routing, first + sort_threads, routing.pairs, others);
  }

  static INLINE void count_pairs(const Routing& routing, int first, int stop, int* counts) {
    constexpr int batch = 8;  // loads that are in flight together
    const auto count = [&](int expert) {
      if (const int index = routing.local_index(expert); index >= 0) atomicAdd(&counts[index], 1);
    };
    int pair = first + threadIdx.x;
#pragma unroll 1
    for (; pair + (batch - 1) * sort_threads < stop; pair += batch * sort_threads) {
      int found[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) found[i] = routing.expert_of(pair + i * sort_threads);
#pragma unroll
      for (const int expert : found) count(expert);
    }
#pragma unroll 1
    for (; pair < stop; pair += sort_threads) count(routing.expert_of(pair));
  }

  // Adds each expert's first row to `earlier`, and lists its bands. A thread has one expert.
  INLINE void place_experts(const SortParams& params) {
    constexpr int row_bits = 17;  // one running sum has the rows, and above them the row tiles
    const int expert = threadIdx.x, warp = threadIdx.x / warp_size;
    const bool scans = warp * warp_size <= params.routing.local_experts;
    int count = 0, tiles = 0, before = 0;
    if (scans) {
      if (expert < params.routing.local_experts) count = earlier[expert] + others[expert];
      tiles = count + params.tile_height - 1 >> __ffs(params.tile_height) - 1;
      const int own = tiles << row_bits | count + params.token_tile - 1 & -params.token_tile;
      before = warp_inclusive_sum(own) - own;
      if (lane_id() == warp_size - 1) of_warps[warp] = before + own;
    }
    __syncthreads();
    if (scans) before += __reduce_add_sync(whole_warp, lane_id() < warp ? of_warps[lane_id()] : 0);
    const int first_row = before & (1 << row_bits) - 1, first_tile = before >> row_bits;
    if (count) earlier[expert] += first_row;
    __syncthreads();

    if (blockIdx.x > 0 || !scans) return;
    if (expert == params.routing.local_experts) *params.row_tiles = first_tile;
    const gemm::Band whole{expert, first_row, first_row + count, first_tile};
#pragma unroll 1
    for (int tile = first_tile; tile < first_tile + tiles; ++tile)
      params.bands[tile] = gemm::band_within(whole, tile, params.tile_height);
  }

  // Each expert's pairs: in each of this block's warps, in earlier blocks, and in all the rest.
  alignas(16) u8 in_warp[experts][warps];
  int earlier[experts], others[experts];
  int of_warps[warps];
};

}  // namespace jc::moe
