// A layer's first launch. Its first blocks sort the pairs by expert, while the others bring the
// tokens into the form that the weights' format multiplies.
#include <cuda_fp8.h>

#include "../formats/arrange.cuh"
#include "sort.cuh"

namespace jc::moe {

enum TokenForm { plain, quantized, arranged };

// The threads of a block that take tokens. Arranging is slow for one SM, so more blocks share it.
template <TokenForm Form>
constexpr int token_threads = Form == arranged ? 256 : sort_threads;

struct DispatchParams {
  SortParams sort;
  gemm::ArrangeParams tokens;  // `out` is dense
  float* scales;               // of FP8 tokens: [K / 128, tokens]
};

// To DeepSeek's FP8. Thread `index` has 8 channels, and 16 threads share a scale.
template <class T>
INLINE void quantize_channels(const DispatchParams& params, u32 index) {
  const auto& tokens = params.tokens;
  const u32 per_row = ceil_div(tokens.k, gemm::scale_block) * 16;
  const i64 row = index / per_row;
  const int channel = index % per_row * 8;
  const bool exists = row < tokens.rows && channel < tokens.k;
  const auto* source = reinterpret_cast<const uint4*>(tokens.x + row * tokens.x_stride);
  const Eight x = unpack_eight<T>(exists ? source[channel / 8] : uint4{});
  const float scale = scale_for<e4m3>(max_of_lanes<1, 16>(x.largest_magnitude()));
  if (!exists) return;
  store_eight(reinterpret_cast<e4m3*>(tokens.out) + row * tokens.k + channel, x.over(scale));
  if (channel % gemm::scale_block == 0)
    params.scales[channel / gemm::scale_block * tokens.rows + row] = scale;
}

template <class T, TokenForm Form>
__global__ void __launch_bounds__(sort_threads, Form == quantized ? 2 : 1)
dispatch(const __grid_constant__ DispatchParams params) {
  __shared__ Sort sort;
  const int token_block = int(blockIdx.x) - ceil_div(params.sort.routing.pairs, sort_threads);
  let_next_kernel_start();  // it reads nothing before its own wait
  if (token_block < 0) sort.clear();
  else if (threadIdx.x >= token_threads<Form>) return;
  wait_for_previous_kernel();

  const u32 index = token_block * token_threads<Form> + threadIdx.x;
  if (token_block < 0) sort.run<T>(params.sort);
  else if constexpr (Form == quantized) quantize_channels<T>(params, index);
  else if constexpr (Form == arranged) gemm::arrange_channels<T, false>(params.tokens, index);
}

}  // namespace jc::moe
