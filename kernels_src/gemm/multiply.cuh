// A consumer warpgroup's loop along K, for each kind of input.
#pragma once

#include "config.cuh"
#include "nvfp4.cuh"

namespace jc::gemm {

template <class C>
class Multiplier {
  using Input = typename C::Input;
  using Part = float[C::part_sums];

 public:
  INLINE Multiplier(const Params& params, Shared<C>& shared, int group)
      : shared(shared), steps(ceil_div(params.k, C::tile_k)), first_m(group * group_rows) {}

  // With 16-bit inputs, `meanwhile` runs behind each step's products.
  template <class Task>
  INLINE void multiply(Sums<C>& sums, Task meanwhile) {
#pragma unroll
    for (int i = 0; i < C::parts * C::part_sums; ++i) flat(sums)[i] = 0;
    pin(flat(sums));
    if constexpr (C::nvfp4) multiply_nvfp4(sums);
    else if constexpr (sizeof(Input) == 1) multiply_e4m3(sums);
    else multiply_16_bits(sums, meanwhile);
  }

  // For a warpgroup that has no token.
  INLINE void skip() {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) await_stage(), shared.release(at.next());
  }

 private:
  static INLINE auto& flat(Sums<C>& sums) {
    return reinterpret_cast<float(&)[C::parts * C::part_sums]>(sums);
  }

  INLINE void await_stage() const {
    shared.ring.wait(at);
    if constexpr (C::routed) publish_shared_writes();
  }

  // With the tokens on M, `sums` may span both parts.
  template <class Span>
  INLINE void start(Span& sums, int part, bool add) const {
    const Descriptor x(shared.x[at.stage], C::tokens_on_n ? 0 : first_m);
    const Descriptor w(shared.w[at.stage], part * part_rows + (C::tokens_on_n ? first_m : 0));
#pragma unroll
    for (int s = 0; s < 4; ++s)
      if constexpr (C::tokens_on_n) wgmma<Input>(sums, w.columns(s), x.columns(s), add || s);
      else wgmma<Input>(sums, x.columns(s), w.columns(s), add || s);
  }

  template <class Task>
  INLINE void multiply_16_bits(Sums<C>& sums, Task meanwhile) {
    auto before = at;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, before = at.next()) {
      await_stage();
      begin_wgmmas();
      if constexpr (C::tokens_on_n)
#pragma unroll
        for (int part = 0; part < C::parts; ++part) start(sums[part], part, true);
      else
        start(flat(sums), 0, true);
      end_wgmmas();
      await_wgmmas<1>();
      if (step) shared.release(before);
      meanwhile();
    }
    await_wgmmas<0>(flat(sums));
    shared.release(before);
  }

  // The tensor cores keep only some 14 bits of an e4m3 sum. So each 128 channels are summed apart,
  // and then scaled into a float32 total. The next stage's scales are read behind the last part,
  // so that the next wgmmas need not wait for them. Where memory is the limit, freeing a stage
  // comes first.
  INLINE void multiply_e4m3(Sums<C>& sums) {
    Scales next = await_scales();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Scales scales = next;
#pragma unroll
      for (int part = 0; part < C::parts; ++part) {
        const bool last = part == C::parts - 1;
        Part block;
        begin_wgmmas(), start(block, part, false), end_wgmmas();
        const auto used = last ? at.next() : at;
        const bool reads = last && step + 1 < steps;
        if (reads && !C::tokens_on_n) next = await_scales();
        await_wgmmas<0>(block);
        if (last) shared.release(used);
        if (reads && C::tokens_on_n) next = await_scales();
#pragma unroll
        for (int i = 0; i < C::part_sums; ++i)
          sums[part][i] += scales.x[slot_of<C>(i)] * scales.w[part] * block[i];
      }
    }
  }

  struct Scales {
    float x[C::own_tokens], w[2];
  };

  INLINE Scales await_scales() const {
    await_stage();
    const auto& all = shared.scales[at.stage];
    Scales own;
#pragma unroll
    for (int t = 0; t < C::own_tokens; ++t) own.x[t] = C::block_scales ? all.x[token_in<C>(t)] : 1;
#pragma unroll
    for (int part = 0; part < C::parts; ++part) own.w[part] = C::block_scales ? all.w[part] : 1;
    return own;
  }

  // A piece is 64 channels of a part. While the tensor cores have one, the next is widened and the
  // one after it is read.
  INLINE void multiply_nvfp4(Sums<C>& sums) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      await_stage();
      const Descriptor x(shared.x[at.stage]);
      Piece next = read_piece(0);
#pragma unroll
      for (int i = 0; i < 4 * C::parts; ++i) {
        const Piece piece = next;
        if (i + 1 < 4 * C::parts) next = read_piece(i + 1);
        Fragment16x16 w[4];
        piece.widen(w);
        begin_wgmmas();
#pragma unroll
        for (int s = 0; s < 4; ++s)
          wgmma<Input>(sums[i % 2], w[s], x.columns(i / 2 * 4 + s), true);
        end_wgmmas();
        await_wgmmas<1>();
      }
      await_wgmmas<0>(flat(sums));
      shared.release(at);
    }
  }

  struct Piece {
    uint2 codes[2];  // a block of each of the thread's two rows
    u32 scales[2];

    INLINE void widen(Fragment16x16 (&w)[4]) const {
      using Widener = Nvfp4Widener<Input>;
      const u32 both = Widener::scales(scales[0], scales[1]);
#pragma unroll
      for (int s = 0; s < 4; ++s) {
        const auto two = [&](int r, int late) {
          return Widener::values(s < 2 ? codes[r].x : codes[r].y, s % 2 * 2 + late, both, r);
        };
        w[s] = {two(0, 0), two(1, 0), two(0, 1), two(1, 1)};
      }
    }
  };

  INLINE Piece read_piece(int number) const {
    Piece piece;
    const int block = number / 2 * 4 + lane_id() % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = number % 2 * part_rows + own_row() + 8 * r;
      piece.codes[r] = shared.w[at.stage].template at<uint2>(row, 8 * block);
      piece.scales[r] = shared.nvfp4_scales[at.stage][row][block];
    }
    return piece;
  }

  Shared<C>& shared;
  const int steps, first_m;
  typename Shared<C>::Cursor at;
};

}  // namespace jc::gemm
