// What a GEMM variant fixes at compile time, and what a block shares.
#pragma once

#include "../common/features.cuh"
#include "../common/wgmma.cuh"
#include "params.cuh"

namespace jc::gemm {

// A tile is some tokens times one or two parts of 128 rows of W. Gated, the second is the gate.
constexpr int part_rows = 128;
constexpr int consumer_warps = 8, consumer_threads = consumer_warps * warp_size;

template <class Input_, class Output_, int Tokens, class Features>
struct Config {
  static constexpr bool tokens_on_n = Features::template has<TokensOnN>;
  static constexpr bool paired = Features::template has<Paired>;
  static constexpr bool routed = Features::template has<Routed>;
  static constexpr bool gated = Features::template has<Gated>;
  static constexpr bool block_scales = Features::template has<BlockScales>;
  static constexpr bool nvfp4 = Features::template has<Nvfp4>;

  using Input = Input_;
  using Output = Output_;
  static constexpr bool scales_output = block_scales && same_type<Output, e4m3>;
  static constexpr int threads = consumer_threads + group_threads;

  // The two blocks of a pair take neighbouring tiles of tokens, and each copies half of W for both.
  static constexpr int cluster = paired ? 2 : 1;
  static constexpr int tokens = Tokens;
  static constexpr int parts = gated || nvfp4 || !tokens_on_n ? 2 : 1;
  static constexpr int out_parts = gated ? 1 : parts;
  static constexpr int part_sums = (tokens_on_n ? tokens : part_rows) / 2;  // of one thread
  static constexpr int own_tokens = tokens_on_n ? part_sums / 2 : 2;        // that they belong to

  static constexpr int tile_k = nvfp4 ? 256 : 128 / sizeof(Input);  // 128 bytes of W
  using XTile = SwizzledTile<Input, tokens, tile_k>;
  using WTile = SwizzledTile<u8, parts * part_rows, 128>;

  // What TMA cannot copy, all four producer warps do.
  static constexpr bool threads_copy = routed || block_scales;
  static constexpr int producer_warps = threads_copy ? 4 : 1;

  static constexpr int stage_bytes = sizeof(XTile) + sizeof(WTile) + nvfp4 * WTile::rows * 16;
  static constexpr int ring_bytes = (tokens_on_n && tokens <= 64 ? 160 : 200) * 1024;
  static constexpr int stages = clamp(ring_bytes / stage_bytes, 2, 8);

  static_assert(tokens_on_n ? !paired : tokens == 2 * group_rows && !nvfp4);
};

// A tile's rows are [first_row, stop_row), which may be none.
struct Work {
  int expert;  // -1 when all is done
  int first_row, stop_row, first_feature;
};

template <class C>
INLINE int w_row_of(const Params& params, const Work& work, int part) {
  if (C::gated) return work.first_feature + (part ? params.gate_row : params.up_row);
  return work.first_feature + part * part_rows;
}

// A warp's 16 tokens of the output leave through two of these, in turns.
template <class C>
using OutTile = SwizzledTile<typename C::Output, 16, 128 / sizeof(typename C::Output)>;

template <class C>
struct Shared {
  typename C::XTile x[C::stages];
  typename C::WTile w[C::stages];
  OutTile<C> out[C::tokens_on_n ? 1 : consumer_warps][2];
  u8 nvfp4_scales[C::nvfp4 ? C::stages : 1][C::nvfp4 ? C::WTile::rows : 1][16];
  struct alignas(8) Scales {
    float x[C::tokens], w[2];
  } scales[C::stages];
  float magnitudes[C::tokens_on_n ? C::tokens : 1][consumer_warps];
  Pipeline<C::stages> ring;
  Work works[2];
  Pipeline<2> work_ring;

  using Cursor = typename Pipeline<C::stages>::Cursor;

  INLINE void init() {
    ring.init(1 + C::threads_copy * group_threads, C::cluster * consumer_warps);
    work_ring.init(1, consumer_warps);
  }

  INLINE void release(Cursor at) {
    if constexpr (C::paired) ring.release_in_cluster(at, C::cluster); else ring.release(at);
  }
};

// Where one of a consumer thread's sums lies in a part.
template <class C>
INLINE int token_of(int sum) {
  return C::tokens_on_n ? fragment_column() + column_of(sum) : own_row() + 8 * row_half_of(sum);
}

template <class C>
INLINE int feature_of(int sum) {
  return C::tokens_on_n ? own_row() + 8 * row_half_of(sum) : fragment_column() + column_of(sum);
}

// Which of the thread's own tokens a sum belongs to, and where that token lies.
template <class C>
INLINE constexpr int slot_of(int sum) {
  return C::tokens_on_n ? sum / 4 * 2 + sum % 2 : row_half_of(sum);
}

template <class C>
INLINE int token_in(int slot) {
  return token_of<C>(C::tokens_on_n ? slot / 2 * 4 + slot % 2 : 2 * slot);
}

template <class C>
using Sums = float[C::parts][C::part_sums];

}  // namespace jc::gemm
