// The value warpgroups: the weights times V, and the epilogue.
//
// A tile of results is half of the SM's registers, so each of the two has half of its channels.
#pragma once

#include "load.cuh"
#include "output.cuh"

namespace jc::latent {

template <class C>
class ValueGroup {
  using T = typename C::Activation;
  static constexpr int channels = latent_channels / value_groups, count = channels / 2;
  static constexpr int slabs = channels / Tile::slab_columns;

 public:
  INLINE ValueGroup(const Params& params, Shared& shared, int group)
      : params(params), shared(shared), group(group), loader(params, shared) {}

  // Returns the number of its segments.
  INLINE u32 run() {
#pragma unroll 1
    for (int first = 0; first < stages; ++first) {
      named_sync(handover_barrier + first, threads);
      loader.fill(first);
    }
    wait_for_handover();
    for (u32 number = 0;; ++number) {
      int tiles = uniform(shared.segment(number).tiles);
      if (!tiles) return number;
#pragma unroll
      for (float& sum : acc) sum = 0;
#pragma unroll 1
      for (;; --tiles) {
        refill();
        wait_for_handover();
        if (!tiles) break;
#ifdef TRACE
        if (number == 0 && tiles == shared.segments[0].tiles) MARK(4);
#endif
        rescale();
        multiply();
      }
      MARK(5);
      const Segment& segment = shared.segment(number);
      if (uniform(segment.parts) == 1) store_output(segment); else store_partial(segment);
      __syncwarp();
      MARK(6);
    }
  }

 private:
  INLINE void wait_for_handover() const { named_sync(handover_barrier + at.stage, threads); }

  INLINE void refill() {
    ValueBarrier::sync();
    if constexpr (C::cluster == 2) {
      if (threadIdx.x == 0) shared.ring.empty[at.stage].arrive_in(~blockIdx.x % 2);
      __syncwarp();
      shared.ring.empty[at.stage].wait(at.phase);
    }
    loader.fill(at.next().stage);
  }

  INLINE void rescale() {
    const float* of_rows = shared.rescale[at.stage];
    const Thread thread;
    const float factors[] = {of_rows[thread.row(0)], of_rows[thread.row(1)]};
    if (__any_sync(whole_warp, factors[0] != 1 | factors[1] != 1))
#pragma unroll
      for (int i = 0; i < count; ++i) acc[i] *= factors[row_half_of(i)];
  }

  INLINE void multiply() {
    const Descriptor weights(shared.tiles[at.stage], 0, rotated_slab);
    const Descriptor values(shared.tiles[at.stage], 0, group * slabs);
    fence_registers(acc);
    wgmma_fence();
#pragma unroll
    for (int s = 0; s < tile_keys / 16; ++s)
      wgmma<T, true>(acc, weights.columns(s), values.rows(s), true);
    wgmma_commit();
    wgmma_wait<0>(acc);
  }

  // The result passes through the stage, so that it leaves in whole rows.
  INLINE void store_output(const Segment& segment) {
    Tile& tile = shared.tiles[at.stage];
    const Thread thread;
    const float factors[] = {output_factor(params, softmax_of(thread.row(0))),
                             output_factor(params, softmax_of(thread.row(1)))};
#pragma unroll
    for (int s = 0; s < channels / 16; ++s) {
      const auto two = [&](int i) {
        const float factor = factors[row_half_of(i)];
        return pack<T>(acc[8 * s + i] * factor, acc[8 * s + i + 1] * factor);
      };
      store_fragment(thread.fragment_address(tile, s, thread.group * slabs),
                     {two(0), two(2), two(4), two(6)});
    }
    __syncwarp();

    const int byte = 2 * thread.group * channels + 16 * thread.lane;
    const int first_row = segment.first_row, rows = segment.rows;
#pragma unroll 4
    for (int i = 0; i < warp_rows; ++i)
      if (const int row = thread.first_row + i; row < rows)
        *reinterpret_cast<uint4*>(params.row_of(params.out, first_row + row) + byte) =
            tile.at(row, byte);
    if (thread.index < rows)
      store_statistics(params, first_row + thread.index, softmax_of(thread.index));
  }

  INLINE void store_partial(const Segment& segment) {
    PartialRow* partials = partial_rows(params, blockIdx.x, segment.part);
    const Thread thread;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float* first = partials[thread.row(r)].values + thread.group * channels + thread.lane % 4 * 2;
      if (thread.row(r) < segment.rows)
#pragma unroll
        for (int i = 2 * r; i < count; i += 4)
          *reinterpret_cast<float2*>(first + column_of(i)) = {acc[i], acc[i + 1]};
    }
    if (thread.index < segment.rows) partials[thread.index].softmax = softmax_of(thread.index);
  }

  INLINE OnlineSoftmax softmax_of(int row) const { return shared.finished(at.stage, row); }

  const Params& params;
  Shared& shared;
  const int group;
  Loader<C> loader;
  Ring::Cursor at;
  float acc[count];
};

}  // namespace jc::latent
