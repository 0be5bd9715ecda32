// What a launch passes.
#pragma once

#include "../../common/numeric.cuh"
#include "../../common/ragged.cuh"
#include "../../common/tma.cuh"

namespace jc::prefill {

// The causal, sliding-window and chunked masks, which leave each query one interval of keys.
struct BandMask {
  int causal;
  int window;      // more than any length where there is none
  int chunk_mask;  // clears a position's bits within its chunk; 0 where there are no chunks

  INLINE int begin(int position) const {
    return max(max(position - window + 1, position & chunk_mask), 0);
  }

  INLINE int end(int position, int kv_len) const {
    return causal ? min(position + 1, kv_len) : kv_len;
  }
};

// The factor of Q, K or V: one for the tensor, or one for each block of a head's tokens.
struct InputScale : Scale {
  int block_tokens, blocks;

  INLINE float of_block(int head_of_batch, int token) const {
    return on_device[i64(head_of_batch) * blocks + min(token / block_tokens, blocks - 1)];
  }
};

struct Params {
  TensorMap q_map;
  void* out;
  u32* counters;  // the work tiles taken and the blocks finished; zero between launches
  Lengths q, kv;
  Scale scale, out_scale;
  InputScale q_scale, k_scale, v_scale;
  const float *sinks, *slopes;
  float2* stats;
  const u32* mask;
  const int* mask_rows;

  struct {
    i64 row, token, head;
  } out_strides;
  int requests, heads, group_size;
  BandMask band;
  float softcap;
  int head_offset, total_heads;  // for the slopes where none are given
  int mask_height, mask_width;   // in tiles of 64 x 64

  INLINE float slope_of(int head) const {
    if (slopes) return slopes[head];
    const int h = head + head_offset, n = 1 << 31 - __clz(total_heads);
    return exp2f((h < n ? -8.f * (h + 1) : -4.f * (2 * (h - n) + 1)) / n);
  }
};

}  // namespace jc::prefill
