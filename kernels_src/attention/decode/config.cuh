// What a decode variant fixes at compile time, and what a block shares.
#pragma once

#include "../../common/features.cuh"
#include "../kv_cache.cuh"
#include "../split_kv.cuh"
#include "params.cuh"

namespace jc::decode {

// Every `class C` in this folder is one of these.
template <class Activation_, class Cached_, class Output_, int HeadDim, int Rows, class Features>
struct Config {
  static constexpr bool window = Features::template has<Window>;
  static constexpr bool softcap = Features::template has<SoftCap>;
  static constexpr bool sinks = Features::template has<Sinks>;
  static constexpr bool stats = Features::template has<Stats>;
  static constexpr bool cyclic = Features::template has<Cyclic>;
  static constexpr bool position_shift = Features::template has<PositionShift>;
  static constexpr bool drafts = Features::template has<Drafts>;
  static constexpr bool beams = Features::template has<Beams>;

  using Activation = Activation_;
  using Cached = Cached_;
  using Output = Output_;
  using Arguments = typename Choose<position_shift, RotaryParams, Params>::type;
  static constexpr bool cache_8bit = sizeof(Cached) == 1;

  // What the tensor cores multiply. 8-bit values widen to f16 faster than to bf16.
  using Operand = typename Choose<cache_8bit, f16, Activation>::type;

  // One fragment load spans 32 bytes of a token, so an 8-bit token may end in 16 zeros.
  static constexpr int head_dim = HeadDim;
  static constexpr int token_bytes = head_dim * sizeof(Cached);
  static constexpr int spans = ceil_div(token_bytes, 32);
  static constexpr int fragments = spans * (cache_8bit ? 2 : 1);  // of 16 channels

  static constexpr bool large_shared = block_shared_bytes > 200 * 1024;
  static constexpr int tile_tokens =
      token_bytes <= 128   ? 128
      : token_bytes <= 256 ? 64
                           : (large_shared ? 64 : 32) / ceil_div(token_bytes, 512);
  using Tile = SwizzledTile<Cached, tile_tokens, head_dim>;

  // Just enough in flight to saturate memory: more measures slower.
  static constexpr int ring_bytes = (large_shared && !(cache_8bit && Rows == 8) ? 96 : 64) * 1024;
  static constexpr int stages = clamp(ring_bytes / (2 * sizeof(Tile)), 2, 6);

  // A row is one query head of one new token. A consumer warp has one or two tiles of 8 rows, as
  // its registers allow. `row_warps` divide the rows, and `kv_warps` a KV tile's tokens.
  // `channel_warps` divide the result's channels, and each computes all of their scores.
  static constexpr int rows = Rows;
  static constexpr int row_tiles = rows > 8 && head_dim <= 128 && !position_shift ? 2 : 1;
  static constexpr int row_warps = rows / (8 * row_tiles);
  static constexpr int channel_warps = ceil_div(head_dim, 256);
  static constexpr int kv_warps = clamp(4 / (row_warps * channel_warps), 1, tile_tokens / 16);
  static constexpr int warp_fragments = fragments / channel_warps;  // of the result
  static constexpr int warp_tokens = tile_tokens / kv_warps;
  static constexpr int consumer_warps = row_warps * channel_warps * kv_warps;
  static constexpr int consumer_threads = consumer_warps * warp_size;

  // Beams are gathered token by token, which is too fine for TMA.
  static constexpr bool tma = has_tma && !beams;
  static constexpr int producer_warps = tma ? 1 : 4;
  static constexpr int threads = consumer_threads + producer_warps * warp_size;

  static_assert(sizeof(Activation) == 2, "Q is float16 or bfloat16");
  static_assert(cache_8bit || same_type<Cached, Activation>, "a 16-bit cache has Q's type");
  static_assert(head_dim % 16 == 0, "an MMA takes 16 channels at a time");
  static_assert(row_warps == 1 || row_warps == 2 || row_warps == 4, "1, 2 or 4 warps divide Rows");
  static_assert(spans % channel_warps == 0, "the warps must divide the channels evenly");

  static INLINE int channel_warp() { return threadIdx.x / warp_size / kv_warps % channel_warps; }
};

template <class C>
using PartialRow = Partial<C::fragments * 16>;

// Split-KV: a block's share of the tiles can cut a request at each of its two ends. It continues
// the request that an earlier block began, and opens one that a later block finishes.
template <class C>
struct BlockScratch {
  PartialRow<C> continuing[C::rows], opening[C::rows];
};

// How one channel of K rotates with its position.
struct alignas(8) RopeChannel {
  u32 turns;  // a fraction of 2^32, so that a product with the position drops the whole turns
  float magnitude;
};

template <class C>
struct Shared {
  struct Stage {
    typename C::Tile k, v;
  } stages[C::stages];
  PartialRow<C> partials[C::kv_warps][C::rows];
  RopeChannel channels[C::position_shift ? C::fragments * 16 : 1];
  Pipeline<C::stages> pipeline;

  using Cursor = typename Pipeline<C::stages>::Cursor;
};

// Over half of an SM's. A launch that overlaps the kernel before it could otherwise put two blocks
// on one SM and none on another, which costs up to a fifth.
template <class C>
constexpr int launch_shared_bytes =
    clamp(sizeof(Shared<C>), block_shared_bytes / 2 + 1024, block_shared_bytes);

template <class C>
using ConsumerBarrier = WarpGroupBarrier<1, C::consumer_threads>;

}  // namespace jc::decode
