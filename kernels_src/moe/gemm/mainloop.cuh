// A consumer warpgroup's loop along K. The variant's format chooses which loop that is.
#pragma once

#include "tile.cuh"

namespace jc::gemm {

template <class C>
struct Shared;

// What multiplies one stage's products: a factor for each of a thread's tokens, and for each part.
template <class C>
struct StageScales {
  float x[C::own_tokens], w[2];
};

template <class C>
class Mainloop {
  using Format = typename C::Format;
  using Input = typename C::Input;
  using Part = float[C::part_acc];

 public:
  INLINE Mainloop(const Params& params, Shared<C>& shared, int group)
      : params(params), shared(shared), first_m(group * warpgroup_rows) {}

  INLINE void begin(const WorkTile& work) {
    steps = C::splits_k ? uniform(work.stop_step - work.first_step) : ceil_div(params.k, C::tile_k);
    if constexpr (Format::widens_weights) {
      tokens = uniform(work.stop_row - work.first_row);
      last_channels = params.k - uniform(work.stop_step - 1) * C::tile_k;
      has_features = uniform(work.first_feature) + first_m < params.features;
    }
  }

  // With 16-bit inputs, `overlapped` is called while each step's wgmmas run.
  template <class Task>
  INLINE void multiply(Accumulators<C>& acc, Task overlapped) {
#pragma unroll
    for (int i = 0; i < C::parts * C::part_acc; ++i) flat<C>(acc)[i] = 0;
    fence_registers(flat<C>(acc));
    Format::multiply(*this, acc, overlapped);
  }

  // For a warpgroup that has no token.
  INLINE void skip() {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      wait_for_stage();
      shared.release(at.next());
    }
  }

  // The rest is for the formats.

  INLINE void wait_for_stage() const {
    shared.ring.wait(at);
    if constexpr (C::routed) fence_proxy_async();
  }

  // With the tokens on M, `acc` may span both parts.
  template <class Span>
  INLINE void start(Span& acc, int part, bool add) const {
    const Descriptor x(shared.x[at.stage], C::tokens_on_n ? 0 : first_m);
    const Descriptor w(shared.w[at.stage], part * part_rows + (C::tokens_on_n ? first_m : 0));
#pragma unroll
    for (int s = 0; s < 4; ++s)
      if constexpr (C::tokens_on_n) wgmma<Input>(acc, w.columns(s), x.columns(s), add || s);
      else wgmma<Input>(acc, x.columns(s), w.columns(s), add || s);
  }

  template <class Task>
  INLINE void multiply_16_bits(Accumulators<C>& acc, Task overlapped) {
    auto before = at;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, before = at.next()) {
      wait_for_stage();
      wgmma_fence();
      if constexpr (C::tokens_on_n)
#pragma unroll
        for (int part = 0; part < C::parts; ++part) start(acc[part], part, true);
      else
        start(flat<C>(acc), 0, true);
      wgmma_commit();
      wgmma_wait<1>();
      if (step) shared.release(before);
      overlapped();
    }
    wgmma_wait<0>(flat<C>(acc));
    shared.release(before);
  }

  // The tensor cores keep only some 14 bits of an e4m3 sum. So each 128 channels are summed apart,
  // and then scaled into a float32 total. The next stage's scales are read while the last part's
  // wgmmas run, so that the next ones need not wait. With the tokens on N memory is the limit, and
  // there the stage is released first.
  INLINE void multiply_e4m3(Accumulators<C>& acc) {
    StageScales<C> next = wait_for_scales();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const StageScales<C> scales = next;
#pragma unroll
      for (int part = 0; part < C::parts; ++part) {
        const bool last = part == C::parts - 1;
        Part block;
        wgmma_fence();
        start(block, part, false);
        wgmma_commit();
        const auto used = last ? at.next() : at;
        const bool reads = last && step + 1 < steps;
        if (reads && !C::tokens_on_n) next = wait_for_scales();
        wgmma_wait<0>(block);
        if (last) shared.release(used);
        if (reads && C::tokens_on_n) next = wait_for_scales();
#pragma unroll
        for (int i = 0; i < C::part_acc; ++i)
          acc[part][i] += scales.x[own_token_of<C>(i)] * scales.w[part] * block[i];
      }
    }
  }

  INLINE StageScales<C> wait_for_scales() const {
    wait_for_stage();
    return Format::template stage_scales<C>(shared, at.stage);
  }

  const Params& params;
  Shared<C>& shared;
  const int first_m;
  int steps;
  int tokens;         // that the tile has
  int last_channels;  // that K has from the tile's last step on
  bool has_features;  // whether any of this warpgroup's rows of W exist
  typename Shared<C>::Cursor at;
};

}  // namespace jc::gemm
