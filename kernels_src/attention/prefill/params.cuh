// What a launch passes.
#pragma once

#include "../../common/numeric.cuh"
#include "../../common/ragged.cuh"
#include "../../common/tma.cuh"

namespace jc::prefill {

// The causal, sliding-window and chunked masks, which leave each query one interval of keys.
struct BandMask {
  int left, right;  // the keys that a query sees on each side of its own
  Divisor chunk;    // more than any length where there are no chunks
  int reach;        // about the most keys that a tile of queries sees

  INLINE int begin(int position) const { return max(position - left, chunk_start(position)); }

  INLINE int end(int position, int kv_len) const {
    const u32 chunk_end = u32(chunk_start(position)) + chunk.value;
    return min(position + right + 1, int(min(chunk_end, u32(kv_len))));
  }

 private:
  INLINE int chunk_start(int position) const {
    return chunk.quotient(max(position, 0)) * chunk.value;
  }
};

// The factor of Q, K or V: one for the tensor, for each KV head, or for each block of a head's
// tokens.
struct InputScale : Scale {
  int block_tokens;
  int head_stride;

  INLINE float of_head(int kv_head) const { return at(kv_head * head_stride); }

  INLINE float of_block(int head_of_batch, int token) const {
    return on_device[i64(head_of_batch) * head_stride + min(token / block_tokens, head_stride - 1)];
  }
};

// They are zero between launches.
struct Counters {
  u32 taken[2];  // work tiles, from each queue
  u32 finished;  // work tiles; counted only where some are split
  u32 exited;    // blocks
};

struct Params {
  TensorMap q_map;
  void* out;
  Counters* counters;
  void* partials;  // split-KV's scratch
  Lengths q, kv;
  Scale scale, out_scale;
  InputScale q_scale, k_scale, v_scale;
  const float *sinks, *slopes;
  float* stats;
  const u32* mask;
  const int* mask_rows;

  struct {
    i64 row, token, head;
  } out_strides;
  int requests, heads;
  Divisor group_size;
  // Pack-GQA: a tile's rows are `tile_queries` tokens times `pack` heads, which share a KV head.
  Divisor pack, tile_queries;
  int packs;         // heads over `pack`
  int max_partials;  // that the scratch holds
  BandMask band;
  float softcap;
  int head_offset, total_heads;  // for the slopes where none are given
  int mask_height, mask_width;   // in tiles of 64 x 64
  int stats_as_lse;              // one number for a row, m + log(l), in place of (m, l)

  INLINE float slope_of(int head) const {
    if (slopes) return slopes[head];
    const int h = head + head_offset, n = 1 << 31 - __clz(total_heads);
    return exp2f((h < n ? -8.f * (h + 1) : -4.f * (2 * (h - n) + 1)) / n);
  }
};

}  // namespace jc::prefill
