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
  int *counts, *route_map;  // as the grouped GEMM takes them
  float* row_weights;       // null unless the weight goes on the input
  int token_tile;           // a power of two
};

class Sort {
  static constexpr int warps = sort_threads / warp_size, experts = gemm::max_experts;

 public:
  INLINE void clear() {
    static_assert(sizeof(in_warp) == sort_threads * sizeof(uint4) && experts <= sort_threads);
    reinterpret_cast<uint4*>(in_warp)[threadIdx.x] = {};
    if (threadIdx.x < experts) earlier[threadIdx.x] = others[threadIdx.x] = 0;
    __syncthreads();
  }

  template <class T>
  INLINE void run(const SortParams& params) {
    const Routing& routing = params.routing;
    const int pair = blockIdx.x * sort_threads + threadIdx.x, warp = threadIdx.x / warp_size;
    const int expert = pair < routing.pairs ? routing.local_index(routing.expert_of(pair)) : -1;
    const u32 alike = __match_any_sync(whole_warp, expert);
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

  // Adds each expert's first row to `earlier`. A thread has one expert.
  INLINE void place_experts(const SortParams& params) {
    const int expert = threadIdx.x, warp = threadIdx.x / warp_size;
    const bool exists = expert < params.routing.local_experts;
    const int count = exists ? earlier[expert] + others[expert] : 0;
    if (exists && blockIdx.x == 0) params.counts[expert] = count;
    const int rows = count + params.token_tile - 1 & -params.token_tile;
    const int stop = warp_inclusive_sum(rows);
    if (lane_id() == warp_size - 1) rows_of_warp[warp] = stop;
    __syncthreads();
    const int before = __reduce_add_sync(whole_warp, lane_id() < warp ? rows_of_warp[lane_id()] : 0);
    if (exists) earlier[expert] += before + stop - rows;
    __syncthreads();
  }

  // Each expert's pairs: in each of this block's warps, in earlier blocks, and in all the rest.
  alignas(16) u8 in_warp[warps][experts];
  int earlier[experts], others[experts];
  int rows_of_warp[warps];
};

}  // namespace jc::moe
