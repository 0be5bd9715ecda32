// What a GEMM variant fixes at compile time, and what a block shares.
#pragma once

#include "../../common/features.cuh"
#include "../formats/block_fp8.cuh"
#include "../formats/channel_fp8.cuh"
#include "../formats/int4.cuh"
#include "../formats/mxfp4.cuh"
#include "../formats/nvfp4.cuh"
#include "../formats/plain.cuh"
#include "scale_copier.cuh"

namespace jc::gemm {

template <class Input, class Features>
INLINE auto format_for() {
  if constexpr (Features::template has<BlockScales>) return BlockFp8Format<Input>();
  else if constexpr (Features::template has<ChannelScales>) return ChannelFp8Format<Input>();
  else if constexpr (Features::template has<Nvfp4>) return Nvfp4Format<Input>();
  else if constexpr (Features::template has<Mxfp4>) return Mxfp4Format<Input>();
  else if constexpr (Features::template has<Int4>)
    return Int4Format<Input, Features::template has<ZeroPoints>>();
  else return PlainFormat<Input>();
}

// Every `class C` in moe/ is one of these.
template <class Input_, class Output_, int Tokens, class Features>
struct Config {
  static constexpr bool tokens_on_n = Features::template has<TokensOnN>;
  static constexpr bool paired = Features::template has<Paired>;
  static constexpr bool routed = Features::template has<Routed>;
  static constexpr bool gated = Features::template has<Gated>;

  using Input = Input_;
  using Output = Output_;
  using Format = decltype(format_for<Input, Features>());
  static constexpr bool scales_output = Format::block_scales && same_type<Output, e4m3>;
  static constexpr int threads = consumer_threads + warpgroup_threads;

  // The two blocks of a pair take neighbouring tiles of tokens, and each copies half of W for both.
  static constexpr int cluster = paired ? 2 : 1;
  static constexpr int tokens = Tokens;
  static constexpr int parts = gated || Format::widens_weights || !tokens_on_n ? 2 : 1;
  static constexpr int out_parts = gated ? 1 : parts;
  static constexpr int tile_features = out_parts * part_rows;
  static constexpr int part_acc = (tokens_on_n ? tokens : part_rows) / 2;  // of one thread
  static constexpr int own_tokens = tokens_on_n ? part_acc / 2 : 2;        // that they belong to
  static constexpr int own_features = tokens_on_n ? 2 : part_acc / 2;
  static constexpr bool splits_k = tokens_on_n && tokens <= 64;

  static constexpr int tile_k = Format::tile_k;
  using XTile = SwizzledTile<Input, tokens, tile_k>;
  using WTile = SwizzledTile<u8, parts * part_rows, 128>;

  // The producer's threads copy what TMA cannot: routed rows, and scales.
  static constexpr bool threads_copy = routed || Format::block_scales;
  static constexpr int producer_warps = threads_copy ? 4 : 1;
  static constexpr int producer_threads = producer_warps * warp_size;

  static constexpr int producer_registers = routed || tokens_on_n ? 56 : 40;
  static constexpr int consumer_registers = 252 - producer_registers / 2;

  static constexpr int stage_bytes =
      sizeof(XTile) + sizeof(WTile) + Format::widens_weights * sizeof(typename Format::WScales);
  static constexpr int stages = clamp(216 * 1024 / stage_bytes, 2, 8);

  static_assert(tokens_on_n || tokens == 2 * warpgroup_rows, "M is two warpgroups' rows");
  static_assert(!tokens_on_n || !paired, "pairs of blocks have the tokens on M");
  static_assert(tokens_on_n || !Format::widens_weights, "only wgmma's M side can be in registers");
};

// A warp's 16 tokens of the output are staged for TMA in two of these, in turns.
template <class C>
using OutTile = SwizzledTile<typename C::Output, 16, 128 / sizeof(typename C::Output)>;

template <class C>
struct Shared {
  typename C::XTile x[C::stages];
  typename C::WTile w[C::stages];
  typename Choose<C::tokens_on_n, Nothing, OutTile<C>[consumer_warps][2]>::type out;
  typename C::Format::WScales w_scales[C::stages];
  alignas(8) float scales[C::stages][C::tokens + 2];  // of the tokens, and then of W's parts
  float magnitudes[C::tokens_on_n ? C::tokens : 1][consumer_warps];
  Pipeline<C::stages> ring;
  WorkTile work_tiles[4];
  Pipeline<4> work_ring;

  using Cursor = typename Pipeline<C::stages>::Cursor;
  using WorkCursor = Pipeline<4>::Cursor;

  // See Pipeline::release. Scales, and the tokens of mma.sync, go from cp.async to ordinary loads.
  static constexpr bool each_lane_releases =
      !C::paired && (C::Format::block_scales || (C::Format::widens_weights && C::routed));

  INLINE void init() {
    constexpr int copiers = C::routed ? C::producer_threads : C::threads_copy * scale_copiers;
    ring.init(1 + copiers, each_lane_releases ? consumer_threads : C::cluster * consumer_warps);
    work_ring.init(1, consumer_threads + C::producer_threads);
  }

  // Every warp takes each work tile, with all of its lanes.
  INLINE WorkTile take_work(WorkCursor at) {
    work_ring.wait(at);
    const WorkTile work = work_tiles[at.stage];
    work_ring.release(at, true);
    return work;
  }

  INLINE void release(Cursor at) {
    if constexpr (C::paired) ring.release_in_cluster(at, C::cluster);
    else ring.release(at, each_lane_releases);
  }
};

}  // namespace jc::gemm
