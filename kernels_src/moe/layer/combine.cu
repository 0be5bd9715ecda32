// A layer's last launch: each token gathers its experts' rows, and adds them by their weights.
#include "../../common/sync.cuh"
#include "routing.cuh"

namespace jc::moe {

constexpr int combine_threads = 128;

struct CombineParams {
  Routing routing;
  const uint4* rows;  // dense
  u8* out;
  i64 out_stride;  // in bytes
  int hidden, weight_on_input;
};

// A thread has 8 channels of a token. Lane k reads the route of the token's pair k.
template <class T>
__global__ void __launch_bounds__(combine_threads)
combine(const __grid_constant__ CombineParams params) {
  const Routing& routing = params.routing;
  const int per_row = params.hidden / 8, blocks_of_token = ceil_div(per_row, combine_threads);
  const int token = blockIdx.x / blocks_of_token, pair = token * routing.top_k + lane_id();
  const int own = blockIdx.x % blocks_of_token * combine_threads + threadIdx.x;

  // The previous kernel writes only the rows.
  const bool has_pair = lane_id() < routing.top_k;
  const int own_row = has_pair ? routing.row_of_pair[pair] : -1;
  const float own_weight = has_pair && !params.weight_on_input ? routing.weight_of<T>(pair) : 1;
  wait_for_previous_kernel();
  let_next_kernel_start();

  constexpr int batch = 8;  // loads that are in flight together
  Eight sum{};
#pragma unroll 1
  for (int first = 0; first < routing.top_k; first += batch) {
    uint4 rows[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const i64 row = __shfl_sync(whole_warp, own_row, first + i);
      rows[i] = row >= 0 && own < per_row ? __ldcs(params.rows + row * per_row + own) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const float weight = __shfl_sync(whole_warp, own_row < 0 ? 0 : own_weight, first + i);
      const Eight y = unpack_eight<T>(rows[i]);
#pragma unroll
      for (int c = 0; c < 8; ++c) sum.at[c] += weight * y.at[c];
    }
  }
  auto* out = reinterpret_cast<Bits<T>*>(params.out + token * params.out_stride) + 8 * own;
  if (own < per_row) store_eight(reinterpret_cast<T*>(out), sum);
}

}  // namespace jc::moe
