// What a launch passes.
#pragma once

#include "../../common/ragged.cuh"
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

// They are zero between launches. The first three count only in one that splits.
struct Counters {
  u32 started;
  u32 finished;  // in the low half; the high half has those of them that stay to merge
  u32 exited;
  u32 pace[61];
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
  float* stats;      // may be null
  void* scratch;
  Split* splits;     // the one that each block opened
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
};

}  // namespace jc::latent
