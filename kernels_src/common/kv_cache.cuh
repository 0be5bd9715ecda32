// Finds a token in a KV cache of any layout. jitcache/ops/kv_cache.py fills this in.
#pragma once

#include "tma.cuh"

namespace jc {

// Every layout is [pages, heads, tokens, channels] with some strides, which the maps hold.
// A linear cache has no table: each request is one page.
struct KvCache {
  TensorMap k, v;
  const int* table;
  i64 table_stride;    // from one request's entries to the next's
  i64 v_table_offset;  // from its K entries to its V entries
  int capacity;        // tokens that a request has room for
  int page_shift;      // log2 of the tokens in a page
  int box_tokens;      // tokens in one copy; a power of two, at most a page

  struct Place {
    int k_page, v_page, token;
  };

  INLINE Place locate(int request, int token) const {
    if (!table) return {request, request, token};
    const int* entry = table + request * table_stride + (token >> page_shift);
    return {entry[0], entry[v_table_offset], token & (1 << page_shift) - 1};
  }
};

}  // namespace jc
