// Finds a token in a KV cache of any layout.
#pragma once

#include "../common/tma.cuh"

namespace jc {

// Every layout is [pages, heads, tokens, channels] with some strides.
// A linear cache has no table: each request is one page.
struct KvCache {
  TensorMap k_map, v_map;  // filled in only for a kernel that uses TMA
  const int* table;
  i64 table_stride;    // from one request's entries to the next's
  i64 v_table_offset;  // from its K entries to its V entries
  int page_shift;      // log2 of the tokens in a page
  int box_tokens;      // tokens in one copy: a tile, or a part of it that divides a page

  // K or V.
  struct Half {
    u8* address;
    i64 page_stride, head_stride, token_stride;  // in bytes
    int pages, page_tokens;

    // Null outside the tensor, which TMA too reads as zeros.
    INLINE u8* row(int page, int head, int token) const {
      if (u32(page) >= pages || u32(token) >= page_tokens) return nullptr;
      return address + page * page_stride + head * head_stride + token * token_stride;
    }
  } k, v;
  const int* starts;  // the left padding of a linear cache's rows; may be null

  // TMA is slow for boxes of fewer tokens than a swizzle's pattern has.
  INLINE bool is_gathered() const { return box_tokens < 8; }

  struct Place {
    int k_page, v_page, token;
  };

  INLINE Place locate(int request, int slot) const {
    if (!table)
      return {request, request, slot + (starts ? clamp(starts[request], 0, k.page_tokens) : 0)};
    const int* entry = table + request * table_stride + (slot >> page_shift);
    return {entry[0], entry[v_table_offset], slot & (1 << page_shift) - 1};
  }
};

}  // namespace jc
