// Quantises to block-scaled FP8 and to NVFP4.
//
// A tensor is [experts, rows, k], with one expert for tokens.
#include <cuda_fp8.h>

#include "../gemm/params.cuh"

namespace jc::gemm {

constexpr int quantize_threads = 256;

struct QuantizeParams {
  u8 *wide, *values, *scales;
  ExpertScale global;

  struct Strides {  // in bytes
    i64 expert, row;

    INLINE i64 of(int e, int r) const { return e * expert + r * row; }
  } wide_strides, value_strides, scale_strides;
  i64 scale_column_stride;
  int experts, rows, k;
};

// DeepSeek's FP8, with a scale for each 128 channels of 1 or 128 rows. 16 threads have a row.
template <class T, int BlockRows>
__global__ void __launch_bounds__(quantize_threads)
quantize_fp8(const __grid_constant__ QuantizeParams params) {
  constexpr int rows_at_once = quantize_threads / 16, rounds = ceil_div(BlockRows, rows_at_once);
  const int down = ceil_div(params.rows, rounds * rows_at_once), expert = blockIdx.x / down;
  const int first_row = blockIdx.x % down * rounds * rows_at_once + threadIdx.x / 16;
  const int channel = blockIdx.y * scale_block + threadIdx.x % 16 * 8;
  const auto for_each_row = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < rounds; ++i)
      if (const int row = first_row + i * rows_at_once; row < params.rows && channel < params.k)
        visit(i, row);
  };

  Eight x[rounds];
  float largest = 0;
  for_each_row([&](int i, int row) {
    const u8* from = params.wide + params.wide_strides.of(expert, row);
    x[i] = unpack_eight<T>(reinterpret_cast<const uint4*>(from)[channel / 8]);
    largest = fmaxf(largest, x[i].largest_magnitude());
  });
  if constexpr (BlockRows == 1) largest = max_of_lanes<1, 16>(largest);
  else largest = block_largest_magnitude<quantize_threads>(largest);

  const float scale = scale_for<e4m3>(largest);
  for_each_row([&](int i, int row) {
    u8* into = params.values + params.value_strides.of(expert, row) + channel;
    store_eight(reinterpret_cast<e4m3*>(into), x[i].over(scale));
    u8* own = params.scales + params.scale_strides.of(expert, row / BlockRows);
    if (row % BlockRows == 0 && channel % scale_block == 0)
      *reinterpret_cast<float*>(own + blockIdx.y * params.scale_column_stride) = scale;
  });
}

// The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6; a tie goes to the even code.
INLINE u32 nvfp4_codes(Eight x) {
  u32 codes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float a = fabsf(x.at[i]);
    const u32 magnitude = (a > 0.25f) + (a >= 0.75f) + (a > 1.25f) + (a >= 1.75f) + (a > 2.5f) +
                          (a >= 3.5f) + (a > 5);
    codes |= (magnitude | (x.at[i] < 0) << 3) << 4 * i;
  }
  return codes;
}

// A thread has one of NVFP4's blocks of 16 channels.
template <class T>
__global__ void __launch_bounds__(quantize_threads)
quantize_nvfp4(const __grid_constant__ QuantizeParams params) {
  const i64 index = i64(blockIdx.x) * quantize_threads + threadIdx.x;
  const i64 line = index / (params.k / 16);
  const int block = index % (params.k / 16), row = line % params.rows, expert = line / params.rows;
  if (expert >= params.experts) return;

  const auto* wide = reinterpret_cast<uint4*>(params.wide + params.wide_strides.of(expert, row));
  const Eight early = unpack_eight<T>(wide[2 * block]), late = unpack_eight<T>(wide[2 * block + 1]);
  const float global = params.global.of(expert);
  const float largest = fmaxf(early.largest_magnitude(), late.largest_magnitude());
  const u8 scale = bits_of<e4m3>(largest / 6 * global);
  params.scales[params.scale_strides.of(expert, row) + block] = scale;

  const float step = unpack<f16>(widen<e4m3, false>(scale).x).x / global;
  const uint2 codes{nvfp4_codes(early.over(step)), nvfp4_codes(late.over(step))};
  auto* values = reinterpret_cast<uint2*>(params.values + params.value_strides.of(expert, row));
  values[block] = scale ? codes : uint2{};
}

}  // namespace jc::gemm
