// Stores a consumer thread's two rows of a finished work tile.
#pragma once

#include "output.cuh"
#include "softmax.cuh"

namespace jc::prefill {

template <class C>
using Accumulators = float[C::own_channels / 2];

template <class C>
class Epilogue {
 public:
  INLINE Epilogue(const Params& params, const WorkTile& work, const RowSoftmax<C>& softmax,
                  const Accumulators<C>& acc)
      : params(params), work(work), softmax(softmax), acc(acc),
        scale(C::block_scales ? work.out_scale * softmax.value_unit() : work.out_scale) {}

  INLINE void run() const {
    if (uniform(work.parts) > 1) for_each_row([&](const Row& row) { store_partial(row); });
    else for_each_row([&](const Row& row) { store_output(row); });
  }

 private:
  struct Row {
    int half, query, head;
    bool exists, padding;  // a row of padding exists, and gets zeros
    OnlineSoftmax total;
  };

  static INLINE bool leads_row() { return C::first_channel() + fragment_column() == 0; }

  INLINE Row row_of(int half) const {
    const TileRow<C> place(params, C::row() + 8 * half);
    const int query = work.first_query + place.query;
    const bool exists = C::row() + 8 * half < work.rows, padding = query >= work.q.length;
    const OnlineSoftmax total = softmax.total(half);
    return {half, query, work.head + place.head, exists, padding,
            padding ? OnlineSoftmax::empty() : total};
  }

  // An array of the two rows would hide `half` from the optimiser, which would then keep the
  // accumulators in memory through its early passes. That doubles the time of a compile.
  template <class Visit>
  INLINE void for_each_row(Visit visit) const {
    const Row upper = row_of(0), lower = row_of(1);
    visit(upper);
    visit(lower);
  }

  INLINE void store_partial(const Row& row) const {
    if (!row.exists) return;
    auto* partials = static_cast<PartialRow<C>*>(params.partials) + work.first_partial;
    auto& partial = partials[(row.query * params.heads + row.head) * work.parts];
#pragma unroll
    for (int first = 0; first < C::own_channels; first += 16) {
      const auto own = [&](int i) {
        return row.padding ? 0 : acc[first / 2 + 2 * row.half + i] * scale;
      };
      float* values = partial.values + C::first_channel() + first;
      if constexpr (C::fp8_weights) {
        reinterpret_cast<float4*>(values)[lane_id() % 4] = {own(0), own(4), own(1), own(5)};
      } else {
        reinterpret_cast<float2*>(values)[lane_id() % 4] = {own(0), own(1)};
        reinterpret_cast<float2*>(values + 8)[lane_id() % 4] = {own(4), own(5)};
      }
    }
    if (leads_row()) partial.softmax = row.total;
  }

  // Of each 16 channels a lane stores four neighbours, so that a row's lanes fill a sector. With
  // e4m3 weights, transposing V has put them in order. Otherwise pairs of lanes trade two.
  INLINE void store_output(const Row& row) const {
    using Two = Pair<typename C::Output>;
    using Four = jc::Four<typename C::Output>;
    constexpr int groups = C::own_channels / 16;
    const OutputRow<C> out{params, work.q.row, work.q.start + row.query, row.head};
    const float factor = scale * out.normaliser(row.total);
    const int lane = lane_id() % 4;
    const int channel = C::fp8_weights ? 4 * lane : lane % 2 * 8 + lane / 2 * 4;
    Four* first = reinterpret_cast<Four*>(out.address() + C::first_channel() + channel);

    // All trades come before the first store, so that their latencies overlap.
    Four fours[groups];
#pragma unroll
    for (int i = 0; i < groups; ++i) {
      const auto two = [&](int a, int b) -> Two {
        const float* own = &acc[8 * i + 2 * row.half];
        return pack<typename C::Output>(own[a] * factor, own[b] * factor);
      };
      if constexpr (C::fp8_weights) {
        fours[i] = {two(0, 4), two(1, 5)};
      } else {
        const Two early = two(0, 1), late = two(4, 5);
        const Two traded = __shfl_xor_sync(whole_warp, lane % 2 ? early : late, 1);
        fours[i] = lane % 2 ? Four{traded, late} : Four{early, traded};
      }
    }
    const auto store = [&](auto four_of) {
#pragma unroll
      for (int i = 0; i < groups; ++i)
        if (16 * i + 16 <= C::value_dim || 16 * i + channel < C::value_dim)
          first[4 * i] = four_of(i);
    };
    if (row.exists) store([&](int i) { return fours[i]; });
    if (row.exists && row.padding) store([](int) { return Four{}; });  // rare, so it comes after
    if (C::stats && row.exists && leads_row()) out.store_statistics(row.total);
  }

  const Params& params;
  const WorkTile& work;
  const RowSoftmax<C>& softmax;
  const Accumulators<C>& acc;
  const float scale;
};

}  // namespace jc::prefill
