// The attention mask of one draft token: the tree's bits for other drafts, and the sliding window.
#pragma once

#include "config.cuh"

namespace jc::decode {

template <class C>
class DraftMask {
 public:
  INLINE void load(const Params& params, Request request, int draft) {
    drafts = ~0ull >> 63 - draft;
    if (params.mask) {
      const int words = ceil_div(params.max_q, 32);
      const u32* row = params.mask + (i64(request.index) * params.max_q + draft) * words;
      drafts = row[0] | (words > 1 ? u64(row[1]) << 32 : 0);
    }
    if constexpr (C::window) {
      const int min_offset = request.offset_of(params, draft) + 1 - params.window;
      first_old = request.first_new() + min_offset;
      for (int other = 0; min_offset > 0 && other < request.q_len; ++other)
        if (request.offset_of(params, other) < min_offset) drafts &= ~(1ull << other);
    }
  }

  INLINE bool sees_all(Request request, int first, int stop) const {
    return stop <= request.first_new() && sees_old(first);
  }

  INLINE bool sees(Request request, int token) const {
    const int draft = token - request.first_new();
    return draft < 0 ? sees_old(token) : drafts >> (draft & 63) & 1;
  }

 private:
  INLINE bool sees_old(int token) const { return !C::window || token >= first_old; }

  u64 drafts = 0;     // a bit for each draft that it sees
  int first_old = 0;  // the first earlier token in its window
};

}  // namespace jc::decode
