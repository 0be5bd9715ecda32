// Stores a warp's 16 tokens of an output tile through TMA, in boxes 128 bytes wide.
#pragma once

#include "config.cuh"

namespace jc::gemm {

template <class C>
class TileStore {
  using Output = typename C::Output;
  static constexpr int columns = OutTile<C>::slab_columns;
  static constexpr int part_boxes = part_rows / columns, boxes = C::out_parts * part_boxes;

  // Where the registers have room, the stores are deferred, to overlap the next tile's mainloop.
  static constexpr bool deferred =
      !C::tokens_on_n && sizeof(typename C::Input) == 2 && sizeof(Output) == 2;

 public:
  INLINE TileStore(const Params& params, Shared<C>& shared, int warp) : params(params) {
    if constexpr (!C::tokens_on_n) tiles = shared.out[warp];
  }

  // Takes a tile's parts in order. One that lies past the output's width may be left out.
  INLINE void take(int part, const float (&y)[C::part_acc], int first_row, int first_feature) {
    if (deferred && part == 0) send_rest();
    row = first_row;
    feature = first_feature;
    sent = 0;
#pragma unroll
    for (int i = 0; i < C::part_acc / 2; ++i)
      pairs[part * C::part_acc / 2 + i] = pack<Output>(y[2 * i], y[2 * i + 1]);
    if constexpr (!deferred)
#pragma unroll
      for (int box = 0; box < part_boxes; ++box) send(part * part_boxes + box);
  }

  INLINE void send_one() {
    if (deferred && sent < boxes) {
#pragma unroll
      for (int box = 0; box < boxes; ++box)
        if (box == sent) send(box);
      ++sent;
    }
  }

  INLINE void close() {
    if constexpr (deferred) send_rest();
    if (!C::tokens_on_n && lane_id() == 0) wait_for_stores<0>();
  }

 private:
  INLINE void send_rest() {
#pragma unroll
    for (int box = 0; box < boxes; ++box)
      if (box >= sent) send(box);
  }

  INLINE void send(int box) {
    OutTile<C>& tile = tiles[box % 2];
    if (lane_id() == 0) wait_for_stores<(part_boxes > 1)>();
    __syncwarp();
    fill(tile, &pairs[box * columns / 4]);
    fence_proxy_async();
    __syncwarp();
    if (lane_id() == 0)
      params.out_map.store(tile.box_address(0, 0), feature + box * columns, row, 0, 0);
  }

  static INLINE void fill(OutTile<C>& tile, const Pair<Output>* own) {
    u32 token = fragment_row();
    if constexpr (sizeof(Output) == 1) asm volatile("" : "+r"(token));  // hoisted addresses spill
#pragma unroll
    for (int i = 0; i < columns / 4; i += sizeof(Output) == 2 ? 4 : 1)
      if constexpr (sizeof(Output) == 2) {
        const u32 address = tile.address(lane_id() % 16, 8 * i + lane_id() / 16 * 16);
        store_fragment(address, {own[i], own[i + 1], own[i + 2], own[i + 3]});
      } else {
        const u32 byte = (column_of(2 * i) + fragment_column()) * sizeof(Output);
        tile.template at<Pair<Output>>(token + 8 * row_half_of(2 * i), byte) = own[i];
      }
  }

  const Params& params;
  OutTile<C>* tiles = nullptr;
  Pair<Output> pairs[boxes * columns / 4] = {};
  int row = 0, feature = 0, sent = boxes;
};

}  // namespace jc::gemm
