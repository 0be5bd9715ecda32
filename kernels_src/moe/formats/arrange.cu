// Arranges the tokens of a grouped GEMM with 4-bit weights.
#include "arrange.cuh"

namespace jc::gemm {

constexpr int arrange_threads = 256;

template <class T, bool FromNvfp4>
__global__ void __launch_bounds__(arrange_threads)
arrange(const __grid_constant__ ArrangeParams params) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  arrange_channels<T, FromNvfp4>(params, i64(blockIdx.x) * arrange_threads + threadIdx.x);
}

}  // namespace jc::gemm
