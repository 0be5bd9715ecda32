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
    const u32 alike = lanes_with(expert);
    int rank = __popc(alike & (1u << lane_id()) - 1);
    if (expert >= 0 && rank == 0) {
      in_warp[warp][expert] = __popc(alike);
      atomicAdd(&others[expert], __popc(alike));
    }
    count_other_blocks(routing);
    __syncthreads();
    place_experts(params);

    if (pair >= routing.pairs) return;
    routing.row_of_pair[pair] = -1;
    if (expert < 0) return;
    for (int before = 0; before < warp; ++before) rank += in_warp[before][expert];
    const int row = earlier[expert] + rank;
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

  INLINE void count_other_blocks(const Routing& routing) {
    constexpr int batch = 8;  // loads that are in flight together
    const int blocks = ceil_div(routing.pairs, sort_threads);
    if (blocks == 1) return;
#pragma unroll 1
    for (int first = 0; first < blocks; first += batch) {
      int found[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i)
        found[i] = routing.expert_of(min((first + i) * sort_threads + threadIdx.x, routing.pairs - 1));
#pragma unroll
      for (int& expert : found) expert = routing.local_index(expert);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int block = first + i;
        const bool exists = block * sort_threads + threadIdx.x < routing.pairs && found[i] >= 0;
        if (exists && block != blockIdx.x)
          atomicAdd(&(block < blockIdx.x ? earlier : others)[found[i]], 1);
      }
    }
  }

  // Adds each expert's first row to `earlier`, and lists its bands. A thread has one expert.
  INLINE void place_experts(const SortParams& params) {
    constexpr int row_bits = 17;  // one running sum has the rows, and above them the row tiles
    const int expert = threadIdx.x, warp = threadIdx.x / warp_size;
    const bool exists = expert < params.routing.local_experts;
    const int count = exists ? earlier[expert] + others[expert] : 0;
    const int tiles = count + params.tile_height - 1 >> __ffs(params.tile_height) - 1;
    const int own = tiles << row_bits | count + params.token_tile - 1 & -params.token_tile;
    const int up_to_own = warp_inclusive_sum(own);
    if (lane_id() == warp_size - 1) of_warps[warp] = up_to_own;
    __syncthreads();
    const int before = up_to_own - own +
                       __reduce_add_sync(whole_warp, lane_id() < warp ? of_warps[lane_id()] : 0);
    const int first_row = before & (1 << row_bits) - 1, first_tile = before >> row_bits;
    if (exists) earlier[expert] += first_row;
    __syncthreads();

    if (blockIdx.x > 0) return;
    if (expert == params.routing.local_experts) *params.row_tiles = first_tile;
    const gemm::Band whole{expert, first_row, first_row + count, first_tile};
#pragma unroll 1
    for (int tile = first_tile; tile < first_tile + tiles; ++tile)
      params.bands[tile] = gemm::band_within(whole, tile, params.tile_height);
  }

  // Each expert's pairs: in each of this block's warps, in earlier blocks, and in all the rest.
  alignas(16) u8 in_warp[warps][experts];
  int earlier[experts], others[experts];
  int of_warps[warps];
};

}  // namespace jc::moe
