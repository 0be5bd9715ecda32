// Packs a boolean mask into tiles of 64 x 64 bits, each laid out as wgmma's accumulators are.
//
// The grid's x is a request's tile row, and its y the tile column. A thread makes one word.
#include "../../common/ragged.cuh"
#include "../../common/wgmma.cuh"

namespace jc::prefill {

struct MaskParams {
  const u8* mask;
  u32* bits;
  int* rows;
  Lengths q, kv;
  i64 request_stride, query_stride, key_stride;
  int requests, queries, keys;  // the boolean mask's shape
};

__global__ void __launch_bounds__(warpgroup_threads)
pack_mask(const __grid_constant__ MaskParams params) {
  const int height = gridDim.x / params.requests;
  const int request = blockIdx.x / height, first_query = blockIdx.x % height * 64;
  const auto queries_of = [&](int r) { return min(params.q.of(r).length, params.queries); };
  const auto padded = [&](int r) { return ceil_div(queries_of(r), 128) * 128; };

  int first_row = 0;
  for (int r = lane_id(); r < request; r += warp_size) first_row += padded(r);
  first_row = __reduce_add_sync(whole_warp, first_row);
  if (first_query + blockIdx.y + threadIdx.x == 0) {
    if (request == 0) params.rows[0] = 0;
    params.rows[request + 1] = first_row + padded(request);
  }
  if (first_query >= padded(request)) return;

  const int queries = queries_of(request), keys = min(params.kv.of(request).length, params.keys);
  const u8* mask = params.mask + request * params.request_stride;
  u32 word = 0;
#pragma unroll
  for (int bit = 0; bit < 32; ++bit) {
    const int i = first_query + own_row() + 8 * row_half_of(bit);
    const int j = blockIdx.y * 64 + fragment_column() + column_of(bit);
    if (i < queries && j < keys && mask[i * params.query_stride + j * params.key_stride])
      word |= 1u << bit;
  }
  const i64 tile = i64(first_row + first_query) / 64 * gridDim.y + blockIdx.y;
  params.bits[tile * warpgroup_threads + threadIdx.x] = word;
}

}  // namespace jc::prefill
