// What a launch passes, and what it says of one request.
#pragma once

#include "../../common/numeric.cuh"
#include "../rope.cuh"

namespace jc::decode {

// The cache slots of a request whose oldest tokens give way to new ones.
struct CyclicWindow {
  int size;  // the tokens kept, sink tokens included; more than any length where there is none
  int sink_tokens;
  int bubble;  // unused slots after the sink tokens, so that the ring starts a page

  INLINE int ring_begin() const { return sink_tokens + bubble; }
  INLINE int ring_end() const { return size + bubble; }

  INLINE int slot_of(int token) const {
    if (token < sink_tokens) return token;
    return ring_begin() + (token - sink_tokens) % (size - sink_tokens);
  }
};

// Each beam counts as a request. A feature's pointers are null where it is not used.
struct Params {
  u16* q;
  void* out;
  const int* seq_lens;
  void* scratch;  // a BlockScratch for each block
  u32* counters;  // one for each block, zero between launches
  Scale scale, k_scale, v_scale, out_scale;

  struct Strides {
    i64 token, head;
  } q_strides, out_strides;
  int requests;
  int max_length;
  int group_size;       // query heads for each KV head
  int blocks_per_head;  // above 1 only where a KV head has more rows than a block serves
  int after_append;     // the kernel before is `append`

  int tokens, max_q;  // of all requests in q, and of one
  int window;
  float softcap;
  CyclicWindow cyclic;
  int position_shift;
  int beams;
  i64 indirection_stride;

  const int* q_lens;
  const u32* mask;
  const int* position_offsets;
  const int* indirection;
  const float* sinks;
  float2* stats;

  INLINE u16* q_row(int token, int head) const {
    return q + token * q_strides.token + head * q_strides.head;
  }

  INLINE int q_len_of(int request) const {
    return q_lens ? clamp(q_lens[request], 0, max_q) : max_q;
  }
};

struct RotaryParams : Params {
  Rope rope;
};

// Its tokens are numbered from 0. The last `q_len` are new: one, or the drafts of a speculation.
struct Request {
  int index, length, q_len;

  static INLINE Request at(const Params& params, int index, bool drafts) {
    const int length = clamp(params.seq_lens[index], 0, params.max_length);
    return {index, length, drafts ? params.q_len_of(index) : 1};
  }

  INLINE int first_new() const { return length - q_len; }

  // Where its new tokens start in q. The whole warp must call this.
  INLINE int first_in_q(const Params& params) const {
    if (!params.q_lens) return index * params.max_q;
    int before = 0;
    for (int r = lane_id(); r < index; r += warp_size) before += params.q_len_of(r);
    return __reduce_add_sync(whole_warp, before);
  }

  // A draft's distance from the first new token: its depth in the tree.
  INLINE int offset_of(const Params& params, int draft) const {
    return params.position_offsets ? params.position_offsets[index * params.max_q + draft] : draft;
  }

  // The length that RoPE sees. Position shift closes the gap after the sink tokens.
  INLINE int rotary_length(const Params& params) const {
    return params.position_shift ? min(length, params.cyclic.size) : length;
  }

  INLINE int rotary_position(const RotaryParams& params, int token) const {
    const int draft = token - first_new();
    int position = 0 <= draft && draft < q_len ? first_new() + offset_of(params, draft) : token;
    if (token >= params.cyclic.sink_tokens) position -= length - rotary_length(params);
    return params.rope.effective(position);
  }
};

}  // namespace jc::decode
