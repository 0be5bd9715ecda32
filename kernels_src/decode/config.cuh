// What a decode variant fixes at compile time, and what a block shares.
#pragma once

#include "../common/features.cuh"
#include "../common/kv_cache.cuh"
#include "../common/softmax.cuh"
#include "params.cuh"

namespace jc::decode {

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
  static constexpr bool narrow_cache = sizeof(Cached) == 1;

  // What the tensor cores multiply. 8-bit values widen to f16 faster than to bf16.
  using Operand = typename Choose<narrow_cache, f16, Activation>::type;

  // One fragment load spans 32 bytes of a token, so an 8-bit token may end in 16 zeros.
  static constexpr int head_dim = HeadDim;
  static constexpr int token_bytes = head_dim * sizeof(Cached);
  static constexpr int spans = ceil_div(token_bytes, 32);
  static constexpr int fragments = spans * (narrow_cache ? 2 : 1);  // of 16 channels

  static constexpr bool roomy = block_shared_bytes > 200 * 1024;
  static constexpr int tile_tokens =
      token_bytes <= 128 ? 128 : token_bytes <= 256 || roomy ? 64 : 32;
  using Tile = SwizzledTile<Cached, tile_tokens, head_dim>;

  // Just enough in flight to saturate memory: more measures slower.
  static constexpr int ring_bytes = (roomy && !(narrow_cache && Rows == 8) ? 96 : 64) * 1024;
  static constexpr int stages = clamp(ring_bytes / (2 * sizeof(Tile)), 2, 6);

  // A row is one query head of one new token. A consumer warp has one or two octets of rows, as
  // its registers allow. The warps of the same rows are a team, and divide a tile's tokens.
  static constexpr int rows = Rows;
  static constexpr int octets = rows > 8 && head_dim <= 128 && !position_shift ? 2 : 1;
  static constexpr int teams = rows / (8 * octets);
  static constexpr int team_size = clamp(4 / teams, 1, tile_tokens / 16);
  static constexpr int warp_tokens = tile_tokens / team_size;
  static constexpr int consumer_warps = teams * team_size;
  static constexpr int consumer_threads = consumer_warps * warp_size;

  // Beams are gathered token by token, which is too fine for TMA.
  static constexpr bool tma = has_tma && !beams;
  static constexpr int producer_warps = tma ? 1 : 4;
  static constexpr int threads = consumer_threads + producer_warps * warp_size;

  static_assert(head_dim % 16 == 0 && (teams == 1 || teams == 2 || teams == 4));
};

// One row's attention over some of its tokens, not yet normalised. The padding also spreads a
// warp's stores over the banks.
template <class C>
struct alignas(16) Partial {
  float values[C::fragments * 16];
  Softmax softmax;
};

// A block's share of the tiles can cut a request at each of its two ends.
template <class C>
struct BlockScratch {
  Partial<C> continuing[C::rows], opening[C::rows];
};

// How one channel of K turns with its position.
struct alignas(8) Spin {
  u32 turns;  // a fraction of 2^32, so that a product with the position drops the whole turns
  float magnitude;
};

template <class C>
struct Shared {
  struct Stage {
    typename C::Tile k, v;
  } stages[C::stages];
  Partial<C> partials[C::team_size][C::rows];
  Spin spins[C::position_shift ? C::fragments * 16 : 1];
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
