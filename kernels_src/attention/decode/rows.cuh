// The rows of Q that a block serves.
//
// A KV head has a row for each of its query heads and each new token, token by token. They are cut
// into the grid's columns.
#pragma once

#include "config.cuh"

namespace jc::decode {

template <class C>
struct Column {
  int kv_head, first_row;

  INLINE explicit Column(const Params& params)
      : kv_head(blockIdx.x / params.blocks_per_head),
        first_row(blockIdx.x % params.blocks_per_head * C::rows) {}

  INLINE int rows_for(const Params& params, int q_len) const {
    return clamp(q_len * params.group_size - first_row, 0, C::rows);
  }
};

struct Row {
  int draft;        // which of the request's new tokens
  int token, head;  // its place in q and in the output
};

// One request's rows in this column. The whole warp must call the constructor.
template <class C>
class Rows {
 public:
  INLINE Rows(const Params& params, Column<C> column, Request request)
      : column(column),
        group_size(params.group_size),
        first_token(C::drafts ? request.first_in_q(params) : request.index) {
    const int q_len = C::drafts ? min(request.q_len, params.tokens - first_token) : 1;
    count = column.rows_for(params, q_len);
  }

  INLINE Row operator[](int i) const {
    const int row = column.first_row + i, draft = C::drafts ? u32(row) / group_size : 0;
    return {draft, first_token + draft, (column.kv_head - draft) * group_size + row};
  }

  int count;

 private:
  const Column<C> column;
  const int group_size, first_token;
};

}  // namespace jc::decode
