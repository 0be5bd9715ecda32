// What a prefill variant fixes at compile time, and what a block shares.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../../common/features.cuh"
#include "../../common/wgmma.cuh"
#include "params.cuh"
#include "row_sums.cuh"

namespace jc::prefill {

// What becomes of a K or V tile between its copy and its use.
enum class Conversion { none, widen, transpose };

// The types and tiles of K, or of V.
template <class Stored, class Operand_, int Tokens, int Channels, Conversion How>
struct KvTraits {
  using Operand = Operand_;
  using StoredType = Stored;
  static constexpr Conversion conversion = How;
  static constexpr bool converted = How != Conversion::none;
  static constexpr int stored_bytes = Channels * sizeof(Stored);  // of a token
  static constexpr int channels = ceil_div(Channels, 16) * 16;

  using Copy = SwizzledTile<Stored, Tokens, Channels>;
  using Tile =
      typename Choose<How == Conversion::transpose, SwizzledTile<Operand, channels, Tokens>,
                      SwizzledTile<Operand, Tokens, Channels>>::type;
};

// Every `class C` in this folder is one of these.
template <class Query_, class Key, class Value, class Output_, int HeadDim, int ValueDim,
          int Consumers, int TileKv, class Features>
struct Config {
  static constexpr bool softcap = Features::template has<SoftCap>;
  static constexpr bool alibi = Features::template has<Alibi>;
  static constexpr bool sinks = Features::template has<Sinks>;
  static constexpr bool stats = Features::template has<Stats>;
  static constexpr bool custom_mask = Features::template has<CustomMask>;
  static constexpr bool block_scales = Features::template has<BlockScales>;

  using Query = Query_;
  using Output = Output_;
  static constexpr int value_dim = ValueDim;
  static constexpr int consumers = Consumers;  // warpgroups
  // A warpgroup's registers hold 256 channels of the result. With more, the warpgroups divide the
  // channels in place of the rows, and each computes all of the scores.
  static constexpr bool divides_channels = ValueDim > 256;
  static constexpr int tile_q = (divides_channels ? 1 : consumers) * warpgroup_rows;
  static constexpr int tile_kv = TileKv;
  static constexpr int consumer_threads = consumers * warpgroup_threads;

  // A custom mask and block scales are laid out for tiles of one head.
  static constexpr bool packs_heads = !custom_mask && !block_scales;

  // K is multiplied in Q's type. V is in e4m3 where both are narrow and the registers hold the
  // second set of accumulators that this needs, and else in 16 bits.
  static constexpr bool fp8_weights =
      sizeof(Query) == 1 && same_type<Value, e4m3> && ValueDim <= 128;
  // e4m3 weights are multiplied by 2^8, to use the type's range.
  static constexpr float weight_shift = fp8_weights ? 8 : 0;
  // Statistics report the maxima, and e4m3 has no range to spare. Otherwise they may lag behind.
  static constexpr bool exact_maxima = stats || fp8_weights || block_scales;
  // With e4m3 weights the softmax is the limit. So the tensor cores add up each row's weights,
  // unless statistics need the unrounded ones, and the warpgroups gain nothing by taking turns.
  static constexpr bool sums_by_wgmma =
      same_type<Query, e4m3> && fp8_weights && !stats && !block_scales;
  static constexpr bool takes_turns = !fp8_weights;
  static constexpr bool v_as_stored = sizeof(Value) == 2 || fp8_weights;
  using QTile = SwizzledTile<Query, tile_q, HeadDim>;
  using K = KvTraits<Key, Query, tile_kv, HeadDim,
                     same_type<Key, Query> ? Conversion::none : Conversion::widen>;
  using V = KvTraits<Value, typename Choose<v_as_stored, Value, f16>::type, tile_kv, ValueDim,
                     fp8_weights   ? Conversion::transpose
                     : v_as_stored ? Conversion::none
                                   : Conversion::widen>;
  static constexpr bool integer_scores = same_type<Query, i8>;
  static constexpr int score_steps = ceil_div(HeadDim * sizeof(Query), 32);
  static constexpr int value_steps = tile_kv * sizeof(typename V::Operand) / 32;

  static constexpr int own_channels = V::channels / (divides_channels ? consumers : 1);
  static constexpr int acc_registers =
      tile_kv / 2 + 4 * value_steps + (1 + fp8_weights) * own_channels / 2;
  static constexpr int other_registers =
      40 + 16 * (softcap || alibi || custom_mask || block_scales) + 32 * integer_scores;

  // Two warps cannot widen both K and V in a step's time. So K gets a warpgroup of its own, where
  // the consumers can spare the registers. ptxas then refuses any instruction of over 128.
  static constexpr bool k_warpgroup =
      K::converted && acc_registers + other_registers <= 224 && ValueDim <= 192;
  static constexpr int threads = consumer_threads + (1 + k_warpgroup) * warpgroup_threads;
  // Where nothing is converted a warp is left for the scheduler. Otherwise K's loader runs it.
  static constexpr bool scheduler_warp = !V::converted;
  static constexpr int producer_registers = consumers == 2 && !k_warpgroup ? 40 : 32;
  static constexpr int consumer_registers = consumers == 3 ? 160 : k_warpgroup ? 224 : 232;

  // Q stays in registers where they have room, which spares shared memory's bandwidth.
  static constexpr bool q_in_registers =
      acc_registers + 4 * score_steps + other_registers <= (consumers == 3 ? 160 : 232);

  // K and V get two stages. What is left goes to a second stage for Q, and then to more of them.
  static constexpr int room = block_shared_bytes - 1024 - sizeof(QTile);
  static constexpr int tile_bytes = sizeof(typename K::Tile) + sizeof(typename V::Tile);
  static constexpr int copy_bytes =
      K::converted * sizeof(typename K::Copy) + V::converted * sizeof(typename V::Copy);
  static constexpr int copy_stages = room >= 2 * (tile_bytes + copy_bytes) ? 2 : 1;
  static constexpr int spare = room - 2 * tile_bytes - copy_stages * copy_bytes;
  static constexpr int q_stages = !q_in_registers && spare >= int(sizeof(QTile)) ? 2 : 1;
  static constexpr int stages =
      clamp(2 + (spare - (q_stages - 1) * int(sizeof(QTile))) / tile_bytes, 2, 4);

  static_assert(consumers == 2 || consumers == 3, "registers are divided for 2 or 3 consumers");
  static_assert(spare >= 0, "Q and two stages of K and V must fit in shared memory");
  static_assert(!custom_mask || tile_kv % 64 == 0 || tile_kv == 32, "a mask has tiles of 64 keys");
  static_assert(!divides_channels || ValueDim == 256 * consumers, "each takes 256 channels");

  // Where a consumer thread's first accumulator lies in the work tile's result.
  static INLINE int row() { return divides_channels ? own_row() % warpgroup_rows : own_row(); }

  static INLINE int first_channel() {
    return divides_channels ? threadIdx.x / warpgroup_threads * own_channels : 0;
  }
};

enum Queue { memory_bound, compute_bound };

// How a launch is divided among its blocks: see balance.cuh.
struct Balance {
  float parts_per_step;  // of split-KV; 0 if no keys are split
  int tiles[2];          // in each Queue
  int memory_blocks;     // those that start on the memory-bound queue

  INLINE bool splits() const { return parts_per_step > 0; }
};

// How far a block has come. It rests in shared memory, since the scheduler has few registers.
struct Progress {
  Queue queue;
  int queues_done, tiles_taken;
  int request, tiles_before, partials_before;  // where the search for the last tile ended
};

// The attention of a tile of one request's rows, over all of their keys or a part of them.
struct WorkTile {
  int request;
  int head, kv_head;  // `head` is the first of its pack
  Lengths::Span q;
  int first_query, first_position;
  int rows;        // that are in use
  int warpgroups;  // that take part; 0 when all is done
  int kv_start;
  int valid_begin, valid_end;  // keys outside these are no input, and may be NaN
  int first_key, last_key;     // where its lowest and highest tiles of keys start
  int parts, first_partial;    // of split-KV: each of the request's rows has `parts` partials
  float logit_scale, out_scale;
  bool has_keys_alone;         // no other work tile reads them
  u64 key_policy;              // for L2

  template <class C>
  INLINE bool has_only_valid_keys(int key) const {
    return valid_begin <= key && key + C::tile_kv <= valid_end;
  }
};

// A row of a work tile: how many queries and heads it lies past the first row's.
template <class C>
struct TileRow {
  int query, head;

  INLINE TileRow(const Params& params, int row)
      : query(C::packs_heads ? params.pack.quotient(row) : row),
        head(C::packs_heads ? row - query * params.pack.value : 0) {}
};

template <class C, bool IsV>
constexpr int converter_warps = C::scheduler_warp ? 1 : C::k_warpgroup && !IsV ? 4 : 2;

template <class C, class H, bool = H::converted>
struct Buffers {
  static constexpr int copy_stages = C::stages;
  typename H::Tile tiles[C::stages];
};

template <class C, class H>
struct Buffers<C, H, true> {
  static constexpr int copy_stages = C::copy_stages;
  typename H::Tile tiles[C::stages];
  typename H::Copy copies[copy_stages];
};

// A KV tile's block scales. The output accumulators are kept in units of V's latest scale.
struct TileScales {
  float k, unit;
  float change;  // the unit before, over this one
};

// `ready` hands tiles to the consumers. `copied` hands them to the converters, if they need any.
template <class C, class H>
struct Rings {
  Pipeline<C::stages> ready;
  Pipeline<Buffers<C, H>::copy_stages> copied;
  TileScales scales[C::stages];  // they travel with K

  // Block scales are read by every lane, and a gather is written by every lane.
  INLINE void init(int converter_warps, bool gathered) {
    ready.init(1, C::block_scales ? C::consumer_threads : 4 * C::consumers);
    copied.init(gathered ? warp_size : 1, converter_warps * warp_size);
  }

  INLINE void release(typename Pipeline<C::stages>::Cursor at) {
    ready.release(at, C::block_scales);
  }
};

template <class C>
struct Shared {
  typename C::QTile q[C::q_stages];
  Buffers<C, typename C::K> k;
  Buffers<C, typename C::V> v;
  typename Choose<C::sums_by_wgmma, RowSummer, Nothing>::type summer;
  Pipeline<C::q_stages> q_ring;
  Rings<C, typename C::K> k_rings;
  Rings<C, typename C::V> v_rings;
  WorkTile work_tiles[4];
  Pipeline<4> work_ring;
  Barrier work_wanted;  // K's loader nears the end of a work tile
  Balance balance;
  Progress progress;
  uint4 zeros;  // stands in for Q's unused rows

  INLINE void init(bool gathered) {
    zeros = {};
    if constexpr (C::sums_by_wgmma) summer.init();
    q_ring.init(1, 4 * C::consumers);
    k_rings.init(converter_warps<C, false>, gathered);
    v_rings.init(converter_warps<C, true>, gathered);
    work_wanted.init(1);
    work_ring.init(warp_size, C::threads - warp_size);  // one warp schedules, and the others read
  }

  // The block's work tiles are numbered from 0.
  INLINE WorkTile& work_tile(u32 number) { return work_tiles[work_ring.after(number).stage]; }

  INLINE void release_work_tile(u32 number) { work_ring.release(work_ring.after(number), true); }

  template <class Visit>
  INLINE void for_each_work_tile(Visit visit) {
    for (u32 number = 0;; ++number) {
      const auto at = work_ring.after(number);
      work_ring.wait(at);
      if (!work_tiles[at.stage].warpgroups) return;
      visit(work_tiles[at.stage], number);
      release_work_tile(number);
    }
  }
};

}  // namespace jc::prefill
