// What a launch passes.
#pragma once

#include "../../common/ragged.cuh"
#include "../online_softmax.cuh"
#include "cache.cuh"

namespace jc::latent {

// A tensor of 16-bit values, [tokens, heads, channels].
struct Rows {
  u8* address;
  i64 token_stride, head_stride;  // in bytes
};

// Rows whose keys are split over `parts` consecutive clusters.
struct alignas(16) Split {
  int first_row, rows, parts;
};

// Of blocks. They are zero between launches, and count only in one that may split.
struct Counters {
  u32 started;
  u32 finished;  // in the low half; the high half has those of them that stay to merge
  u32 exited;
};

// A row is one head of one query, and is numbered token * heads + head.
// To a sparse launch each token is a request, whose length is top_k.
struct Params {
  TensorMap cache_map;
  Cache cache;
  Rows q_latent, q_rotated, out;
  Lengths q, kv;
  const int* table;  // each request's pages; or, where sparse, its slots
  i64 table_stride;
  float* stats;    // may be null
  void* partials;  // split-KV's scratch
  Split* splits;   // scratch too: the one that each block opened
  Counters* counters;
  Scale scale;
  Divisor heads;
  int requests;
  int is_sparse;
  int by_tma;        // whether `cache_map` is filled in
  int stats_as_lse;  // one number for a row, m + log(l), in place of (m, l)

  INLINE u8* row_of(const Rows& rows, u32 row) const {
    const u32 token = heads.quotient(row), head = row - token * heads.value;
    return rows.address + token * rows.token_stride + head * rows.head_stride;
  }

  INLINE void store_statistics(int row, OnlineSoftmax softmax) const {
    if (!stats) return;
    const float2 both = softmax.statistics();
    if (stats_as_lse) stats[row] = both.x + __logf(both.y);
    else reinterpret_cast<float2*>(stats)[row] = both;
  }
};

}  // namespace jc::latent
