// Quantises Q, K or V with one scale for each block of a head's tokens, as SageAttention has them.
//
// A thread block works out one scale. It reads its tokens twice, the second time from L1 or L2.
#include "../../common/numeric.cuh"
#include "../../common/ragged.cuh"

namespace jc::prefill {

constexpr int quantize_threads = 256;

struct QuantizeParams {
  const u16* x;
  u8* out;
  float* scales;
  Lengths lengths;

  struct Strides {
    i64 row, token, head;
  } x_strides, out_strides;
  u32 heads, pieces;  // a piece is 8 channels
  u32 block_tokens, blocks;
};

template <class Input, class Output>
__global__ void __launch_bounds__(quantize_threads)
quantize(const __grid_constant__ QuantizeParams params) {
  const u32 block = blockIdx.x % params.blocks, head = blockIdx.x / params.blocks % params.heads;
  const Lengths::Span span = params.lengths.of(blockIdx.x / params.blocks / params.heads);
  const int first = block * params.block_tokens;

  // Padding reads as zeros.
  const auto for_each_piece = [&](auto visit) {
    const u32 pieces = clamp(span.extent - first, 0, params.block_tokens) * params.pieces;
    for (u32 i = threadIdx.x; i < pieces; i += quantize_threads) {
      const int token = first + i / params.pieces;
      const auto offset = [&](QuantizeParams::Strides strides) {
        return span.row * strides.row + (span.start + token) * strides.token + head * strides.head +
               i % params.pieces * 8;
      };
      const auto* x = reinterpret_cast<const uint4*>(params.x + offset(params.x_strides));
      visit(unpack_eight<Input>(token < span.length ? *x : uint4{}), offset(params.out_strides));
    }
  };

  float largest = 0;
  for_each_piece([&](Eight x, i64) { largest = fmaxf(largest, x.largest_magnitude()); });
  const float scale = scale_for<Output>(block_largest_magnitude<quantize_threads>(largest));
  if (threadIdx.x == 0) params.scales[blockIdx.x] = scale;
  for_each_piece([&](Eight x, i64 offset) {
    store_eight(reinterpret_cast<Output*>(params.out + offset), x.over(scale));
  });
}

}  // namespace jc::prefill
