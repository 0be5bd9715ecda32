// The tile scheduler: from a work item's index to its expert, rows and share of K, by the counts on
// the device.
//
// Within a band the tokens run fastest, so the tiles that run at one time share their rows of X
// and of W in L2. Blocks claim their items from a counter, which keeps such tiles in step
// however uneven the experts are.
//
// The tiles of the last wave are split along K, where they would leave most blocks idle.
#pragma once

#include "band_search.cuh"
#include "config.cuh"

namespace jc::gemm {

// A whole warp uses it.
template <class C>
class Schedule {
  static constexpr int height = C::cluster * C::tokens;

 public:
  INLINE explicit Schedule(const Params& params)
      : params(params), claimed(blockIdx.x / C::cluster - blocks()) {
    tiles = (params.bands ? *params.row_tiles : search.start(params)) * params.tiles_across.value;
    if constexpr (C::splits_k) {
      const int last_wave = tiles < blocks() ? tiles : tiles % blocks();
      splits = last_wave ? min(small_quotient(blocks(), last_wave), params.max_splits) : 1;
      whole_tiles = tiles - last_wave;
    }
  }

  INLINE WorkTile current() const {
    const int index = blocks() + uniform(claimed);
    if (index >= items()) return {-1};
    const int steps = ceil_div(params.k, C::tile_k), slot = index - whole_tiles;
    const bool is_split = C::splits_k && slot >= 0;
    const int split_tile = is_split ? small_quotient(slot, splits) : 0;
    WorkTile work = tile_at(is_split ? whole_tiles + split_tile : index);
    const int share = slot - split_tile * splits;
    work.first_step = is_split ? small_quotient(share * steps, splits) : 0;
    work.stop_step = is_split ? small_quotient((share + 1) * steps, splits) : steps;
    work.splits = is_split ? splits : 1;
    work.slot = slot;
    return work;
  }

  // Lane 0 calls this once for each item, so the counter's last claim brings it back to zero.
  INLINE void claim_next() {
    if (C::paired || items() <= blocks()) claimed += blocks();
    else claimed = atomicInc(params.counters, items() - 1);
  }

 private:
  static INLINE int blocks() { return gridDim.x / C::cluster; }

  INLINE int items() const {
    return C::splits_k ? whole_tiles + (tiles - whole_tiles) * splits : tiles;
  }

  INLINE WorkTile tile_at(u32 index) const {
    const int near = params.tiles_across.quotient(index);  // a row tile of the same band
    const Band band = params.bands ? params.bands[near] : search.find(params, near);
    const u32 number = index - band.first_tile * params.tiles_across.value;
    const u32 down = ceil_div(band.stop_row - band.first_row, height);
    const u32 column = down == 1 ? number : number / down, tile = number - column * down;
    const int first = band.first_row + tile * height + blockIdx.x % C::cluster * C::tokens;
    const int stop = min(min(band.stop_row, params.rows), first + C::tokens);
    WorkTile work{band.expert, min(first, params.rows), stop, int(column * C::tile_features)};
    work.row_tile = band.first_tile + tile;
    return work;
  }

  const Params& params;
  BandSearch<height> search;
  int claimed;  // lane 0's: the current item, counted from the end of the first wave
  int tiles, whole_tiles = 0, splits = 1;
};

}  // namespace jc::gemm
