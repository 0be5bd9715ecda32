// Expands each request's draft mask into a tiled bit mask. docs/tree-mask.md has the layout.
//
// The grid's x is the request. Along y, a thread has the same word of each of the request's steps.
// Every block sums the sizes of the requests before its own, so no block waits for another.
#include "../common/sync.cuh"

namespace jc::tree_mask {

constexpr int threads = 256;
constexpr int max_drafts = 64;

struct Params {
  const u32* mask;
  const int *q_lens, *kv_lens, *first_sparse;
  u32* bits;
  i64* offsets;
  int* starts;
  i64 capacity;  // words in `bits`
  int max_q;
  u32 group_size, tile_q, tile_kv, step_q, step_kv;

  INLINE u32 step_words() const { return step_q * step_kv / 32; }
};

// The lowest `count` bits, for any count.
INLINE u32 low_bits(int count) { return count >= 32 ? ~0u : count <= 0 ? 0 : (1u << count) - 1; }

struct Request {
  int q_len, kv_len, first_sparse;
  u32 first_step, q_steps, kv_steps;

  INLINE Request(const Params& params, int index) {
    q_len = clamp(params.q_lens[index], 0, params.max_q);
    kv_len = max(params.kv_lens[index], 0);
    first_sparse = params.first_sparse ? params.first_sparse[index] : kv_len - q_len;
    first_sparse = clamp(first_sparse, 0, kv_len);
    first_step = first_sparse / params.step_kv;
    q_steps = ceil_div(q_len * params.group_size, params.step_q);
    kv_steps = ceil_div(kv_len, params.step_kv) - first_step;
  }

  INLINE i64 steps() const { return i64(q_steps) * kv_steps; }

  // The 32 keys from `key` on, for a token that sees these drafts.
  INLINE u32 seen(u64 drafts, u32 key) const {
    const int dense = first_sparse - key;
    const u32 sparse =
        dense >= 32 || dense <= -64 ? 0 : dense >= 0 ? drafts << dense : drafts >> -dense;
    return (low_bits(dense) | sparse) & low_bits(min(kv_len - first_sparse, q_len) + dense);
  }
};

// Where a bit of a step lies, and how many from it on lie side by side in one tile's row.
struct Cell {
  u32 row, column, run;

  INLINE Cell(const Params& params, u32 bit) {
    const u32 line = bit / params.tile_kv, tile = line / params.tile_q;
    const u32 tiles_across = params.step_kv / params.tile_kv;
    row = tile / tiles_across * params.tile_q + line % params.tile_q;
    column = tile % tiles_across * params.tile_kv + bit % params.tile_kv;
    run = params.tile_kv - bit % params.tile_kv;
  }
};

// All threads call this.
INLINE i64 steps_before(const Params& params, int request) {
  __shared__ i64 of_warp[threads / warp_size];
  i64 steps = 0;
  for (int r = threadIdx.x; r < request; r += threads) steps += Request(params, r).steps();
  steps = sum_of_lanes<1, warp_size>(steps);
  if (lane_id() == 0) of_warp[threadIdx.x / warp_size] = steps;
  __syncthreads();
  steps = 0;
#pragma unroll
  for (const i64 part : of_warp) steps += part;
  return steps;
}

__global__ void __launch_bounds__(threads) expand(const __grid_constant__ Params params) {
  __shared__ u64 drafts[max_drafts];
  const u32 word = blockIdx.y * threads + threadIdx.x;
  const Cell first_cell(params, 32 * word);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const Request request(params, blockIdx.x);
  if (threadIdx.x < params.max_q) {
    const int words = ceil_div(params.max_q, 32);
    const u32* row = params.mask + (i64(blockIdx.x) * params.max_q + threadIdx.x) * words;
    drafts[threadIdx.x] = row[0] | (words > 1 ? u64(row[1]) << 32 : 0);
  }
  const i64 offset = steps_before(params, blockIdx.x) * params.step_words();
  const bool fits = offset + request.steps() * params.step_words() <= params.capacity;
  if (word == 0) {
    params.offsets[blockIdx.x] = fits ? offset : -1;
    params.starts[blockIdx.x] = request.first_step * params.step_kv;
  }
  if (!fits || word >= params.step_words()) return;

  const auto piece = [&](Cell cell, u32 q_step, u32 kv_step) {
    const u32 token = (q_step * params.step_q + cell.row) / params.group_size;
    const u32 key = (request.first_step + kv_step) * params.step_kv + cell.column;
    return token < request.q_len ? request.seen(drafts[token], key) & low_bits(cell.run) : 0;
  };
  u32* out = params.bits + offset + word;
  for (u32 q_step = 0; q_step < request.q_steps; ++q_step)
    for (u32 kv_step = 0; kv_step < request.kv_steps; ++kv_step, out += params.step_words()) {
      u32 bits = piece(first_cell, q_step, kv_step);
      for (u32 filled = first_cell.run; filled < 32;) {  // only where tile_kv is no multiple of 32
        const Cell cell(params, 32 * word + filled);
        bits |= piece(cell, q_step, kv_step) << filled;
        filled += cell.run;
      }
      *out = bits;
    }
}

}  // namespace jc::tree_mask
