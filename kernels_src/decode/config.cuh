// What a decode variant fixes at compile time, what a launch passes, and what a block shares.
#pragma once

#include "../common/kv_cache.cuh"
#include "../common/softmax.cuh"

namespace jc::decode {

template <class Activation_, class Cached_, int HeadDim, int Heads, int TileTokens, int Stages>
struct Config {
  using Activation = Activation_;
  using Cached = Cached_;
  static constexpr bool narrow_cache = sizeof(Cached) == 1;

  // What the tensor cores multiply. e4m3 widens to f16 in one instruction, and to bf16 in none.
  using Operand = typename Choose<narrow_cache, f16, Activation>::type;

  static constexpr int head_dim = HeadDim;
  static constexpr int heads = Heads;  // query heads that one block serves
  static constexpr int tile_tokens = TileTokens;
  static constexpr int stages = Stages;

  // Each consumer warp has 8 heads. The warps of the same heads are a team, and divide the tokens.
  static constexpr int consumer_warps = 4;
  static constexpr int consumer_threads = consumer_warps * warp_size;
  static constexpr int threads = consumer_threads + warp_size;
  static constexpr int team_size = consumer_warps / (heads / 8);
  static constexpr int warp_tokens = tile_tokens / team_size;

  // One fragment load spans 32 bytes of a row, so an 8-bit row may end in 16 zeros.
  static constexpr int spans = ceil_div(head_dim * sizeof(Cached), 32);
  static constexpr int fragments_per_span = narrow_cache ? 2 : 1;
  static constexpr int fragments = spans * fragments_per_span;  // of 16 channels

  using Tile = SwizzledTile<Cached, tile_tokens, head_dim>;

  static_assert(heads == 8 || heads == 16 || heads == 32);
  static_assert(head_dim % 16 == 0 && warp_tokens % 16 == 0);
};

// One head's attention over some of its tokens, not yet normalised. The padding also spreads a
// warp's stores over the banks.
template <class C>
struct alignas(16) Partial {
  float values[C::fragments * 16];
  Softmax softmax;
};

// A block's share of the tiles can cut a request at each of its two ends.
template <class C>
struct BlockScratch {
  Partial<C> continuing[C::heads], opening[C::heads];
};

// jitcache/ops/decode/call.py and plan.py pack this.
struct Params {
  const u16* q;
  u16* out;
  const int* seq_lens;
  void* scratch;  // a BlockScratch for each block
  u32* counters;  // one for each block, zero between launches
  Scale scale, k_scale, v_scale;
  int requests;
  int group_size;       // query heads for each KV head
  int blocks_per_head;  // above 1 only where a group has more heads than a block serves

  struct Strides {
    i64 request, head;
  } q_strides, out_strides;

  INLINE const u16* q_row(int request, int head) const {
    return q + request * q_strides.request + head * q_strides.head;
  }

  INLINE u16* out_row(int request, int head) const {
    return out + request * out_strides.request + head * out_strides.head;
  }
};

// The heads of this block's column of the grid.
struct Heads {
  int kv, first, count;

  INLINE Heads(const Params& params, int most) {
    kv = blockIdx.x / params.blocks_per_head;
    const int skipped = blockIdx.x % params.blocks_per_head * most;
    first = kv * params.group_size + skipped;
    count = min(most, params.group_size - skipped);
  }
};

template <class C>
struct Shared {
  struct Stage {
    typename C::Tile k, v;
  } stages[C::stages];
  Partial<C> partials[C::team_size][C::heads];
  Pipeline<C::stages> pipeline;

  using Cursor = typename Pipeline<C::stages>::Cursor;
};

}  // namespace jc::decode
