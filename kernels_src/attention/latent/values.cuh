// The value warpgroups: the weights times V, and the epilogue.
//
// A tile of results is half of the SM's registers, so each of the two has half of its channels.
#pragma once

#include "load.cuh"
#include "output.cuh"
#include "pace.cuh"

namespace jc::latent {

template <class C>
class ValueGroup {
  using T = typename C::Activation;
  static constexpr int channels = latent_channels / value_groups, count = channels / 2;
  static constexpr int slabs = channels / RowGroup::slab_columns;

  static constexpr bool paced = PACE && C::cluster == 1 && !C::widens;

 public:
  INLINE ValueGroup(const Params& params, Shared& shared)
      : params(params), shared(shared), loader(params, shared) {}

  // Returns its last segment.
  INLINE const Segment& run() {
#pragma unroll 1
    for (int first = 0; first < stages; ++first) {
      named_sync(handover_barrier + first, threads);
      loader.fill(first);
    }
    wait_for_handover();
    for (u32 number = 0;; number = next_segment_index(number)) {
      int tiles = uniform(shared.segment(number).tiles);
      if (!tiles) {
        if (paced && threadIdx.x == 0) pacer.leave(params.counters->pace + 29);
        return shared.segment((number + 4) % 5);
      }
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
        if (number == 0 && tiles == 14) MARK(15);
        rescale();
        multiply();
      }
      MARK(5);
      store(shared.segment(opaque(number)));
      __syncwarp();
      MARK(6);
    }
  }

 private:
  INLINE void wait_for_handover() const { named_sync(handover_barrier + at.stage, threads); }

  INLINE void refill() {
    if (paced && threadIdx.x == 0) pacer.step(params.counters->pace + 29);
    __syncwarp();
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
    const auto weights = shared.tiles[at.stage].descriptor(rotated_slab);
    const auto values = shared.tiles[at.stage].descriptor(uniform(Thread().group) * slabs);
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
    stage_result(thread, params.cache.scale.get());
    if (uniform(segment.parts) == 1) {
      store_rows(thread, rows, [&](int row) { return params.row_of(params.out, first_row + row); });
      if (thread.index < rows)
        store_statistics(params, first_row + thread.index, softmax_of(thread.index));
    } else {
      auto* partials = scratch_of<T>(params, blockIdx.x).rows_of(segment.part);
      store_rows(thread, rows, [&](int row) { return reinterpret_cast<u8*>(partials[row].values); });
      if (thread.index < rows) partials[thread.index].softmax = softmax_of(thread.index);
    }
  }

  INLINE void stage_result(Thread thread, float scale) {
    const float factors[] = {softmax_of(thread.row(0)).normaliser() * scale,
                             softmax_of(thread.row(1)).normaliser() * scale};
#pragma unroll
    for (int s = 0; s < channels / 16; ++s) {
      const auto two = [&](int i) {
        const float factor = factors[row_half_of(i)];
        return pack<T>(acc[8 * s + i] * factor, acc[8 * s + i + 1] * factor);
      };
      store_fragment(thread.fragment_address(shared.tiles[at.stage], s, thread.group * slabs),
                     {two(0), two(2), two(4), two(6)});
    }
    __syncwarp();
  }

  template <class AddressOf>
  INLINE void store_rows(Thread thread, int rows, AddressOf address_of) {
    const int byte = 2 * thread.group * channels + 16 * thread.lane;
#pragma unroll 4
    for (int i = 0; i < warp_rows; ++i)
      if (const int row = thread.first_row + i; row < rows)
        *reinterpret_cast<uint4*>(address_of(row) + byte) = shared.tiles[at.stage].at(row, byte);
  }

  INLINE OnlineSoftmax softmax_of(int row) const { return shared.finished(at.stage, row); }

  const Params& params;
  Shared& shared;
  Loader<C> loader;
  Ring::Cursor at;
  Pacer pacer;
  float acc[count];
};

}  // namespace jc::latent
