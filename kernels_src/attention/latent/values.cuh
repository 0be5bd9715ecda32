// The value warpgroups: the weights times V, and the epilogue.
//
// A tile of results is half of the SM's registers, so each of the two has half of its channels.
#pragma once

#include "load.cuh"
#include "merge.cuh"

namespace jc::latent {

template <class C>
class ValueGroup {
  using T = typename C::Activation;
  static constexpr int channels = latent_channels / value_groups, count = channels / 2;
  static constexpr int slabs = channels / RowGroup::slab_columns;

 public:
  INLINE ValueGroup(const Params& params, Shared& shared)
      : params(params), shared(shared), loader(params, shared) {}

  // Returns the block's last segment.
  INLINE const Segment& run() {
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      wait_for_handover(stage);
      loader.fill(stage);
    }
    wait_for_handover(cursor.stage);
    for (u32 index = 0;; index = SegmentRing::after(index)) {
      int tiles = uniform(shared.segments.at[index].tiles);
      if (!tiles) return shared.segments.at[SegmentRing::before(index)];
#pragma unroll
      for (float& sum : acc) sum = 0;
#pragma unroll 1
      for (;; --tiles) {
        refill();
        wait_for_handover(cursor.stage);
        if (!tiles) break;  // this is the stage of the next segment's Q
        rescale();
        multiply();
      }
      store(shared.segments.at[opaque(index)]);
      __syncwarp();
    }
  }

 private:
  static INLINE void wait_for_handover(int stage) { named_sync(handover_barrier + stage, threads); }

  INLINE void refill() {
    ValueBarrier::sync();
    if constexpr (C::cluster == 2) {
      Barrier& free_in_twin = shared.free_in_twin[cursor.stage];
      if (threadIdx.x == 0) free_in_twin.arrive_in(~blockIdx.x % 2);
      __syncwarp();
      free_in_twin.wait(cursor.phase);
    }
    loader.fill(cursor.next().stage);
  }

  INLINE void rescale() {
    const Thread thread;
    const float* of_rows = shared.rescale[cursor.stage];
    const float factors[] = {of_rows[thread.row(0)], of_rows[thread.row(1)]};
    if (__any_sync(whole_warp, factors[0] != 1 | factors[1] != 1))
#pragma unroll
      for (int i = 0; i < count; ++i) acc[i] *= factors[row_half_of(i)];
  }

  INLINE void multiply() {
    const Tile& tile = shared.tiles[cursor.stage];
    const auto weights = tile.descriptor(rotated_slab);
    const auto values = tile.descriptor(uniform(Thread().warpgroup) * slabs);
    fence_registers(acc);
    wgmma_fence();
#pragma unroll
    for (int s = 0; s < tile_keys / 16; ++s)
      wgmma<T, true>(acc, weights.columns(s), values.rows(s), true);
    wgmma_commit();
    wgmma_wait<0>(acc);
  }

  // The result passes through the stage, so that it leaves in whole rows.
  INLINE void store(const Segment& segment) {
    const Thread thread;
    const int first_row = segment.first_row, rows = segment.rows;
    normalise_into_stage(thread);
    if (uniform(segment.parts) == 1) {
      store_rows(thread, rows, [&](int row) { return params.row_of(params.out, first_row + row); });
      if (thread.index < rows)
        params.store_statistics(first_row + thread.index, softmax_of(thread.index));
    } else {
      auto* partials = partial_rows<T>(params, blockIdx.x, segment.part);
      store_rows(thread, rows, [&](int row) { return partials[row].values; });
      if (thread.index < rows) partials[thread.index].softmax = softmax_of(thread.index);
    }
  }

  INLINE void normalise_into_stage(Thread thread) {
    const Tile& tile = shared.tiles[cursor.stage];
    const float scale = params.cache.scale.get();
    const float factors[] = {softmax_of(thread.row(0)).normaliser() * scale,
                             softmax_of(thread.row(1)).normaliser() * scale};
#pragma unroll
    for (int s = 0; s < channels / 16; ++s) {
      const auto two = [&](int i) {
        const float factor = factors[row_half_of(i)];
        return pack<T>(acc[8 * s + i] * factor, acc[8 * s + i + 1] * factor);
      };
      store_fragment(thread.fragment_address(tile, s, thread.warpgroup * slabs),
                     {two(0), two(2), two(4), two(6)});
    }
    __syncwarp();
  }

  template <class AddressOf>
  INLINE void store_rows(Thread thread, int rows, AddressOf address_of) {
    const int piece = thread.warpgroup * warp_size + thread.lane;
#pragma unroll 4
    for (int i = 0; i < warp_rows; ++i)
      if (const int row = thread.first_row + i; row < rows)
        reinterpret_cast<uint4*>(address_of(row))[piece] =
            shared.tiles[cursor.stage].at(row, piece * sizeof(uint4));
  }

  INLINE OnlineSoftmax softmax_of(int row) const { return shared.finished(cursor.stage, row); }

  const Params& params;
  Shared& shared;
  Loader<C> loader;
  Cursor cursor;
  float acc[count];
};

}  // namespace jc::latent
