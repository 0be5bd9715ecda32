// What the 4-bit formats share. Hopper cannot multiply them, so their weights are widened to 16-bit
// floats in registers, on their way to wgmma.
//
// Of each 64 channels, lane t of a row widens the 16 from 16t on, which have one scale. Its pair r
// has the channels 16t + 8(r / 4) + r % 4, and 4 later, since a word's nibbles p and p + 4 take the
// fewest instructions. wgmma takes them for the channels 8r + 2t and the next, so the tokens'
// channels are put there beforehand: they are "arranged".
#pragma once

#include "plain.cuh"

namespace jc::gemm {

INLINE constexpr int arranged_place(int channel) {
  const int t = channel / 16 % 4, r = channel / 8 % 2 * 4 + channel % 4;
  return channel / 64 * 64 + 8 * r + 2 * t + channel / 4 % 2;
}

// `Own` is the format that derives from this. It has:
//
//   WScales, w_scale_bytes, copy_w_scales  a stage's scales, and their copy
//   Reader(params).read(scales, part, channel)  the Stored scales of the thread's two rows
//   Factors(stored).pair(word, p, row)  a word's values p and p + 4, widened
template <class Input, class Own>
struct WidenedFormat : PlainFormat<Input> {
  static constexpr int tile_k = 256;
  static constexpr bool widens_weights = true;

  template <class C, class Task>
  static INLINE void multiply(Mainloop<C>& loop, Accumulators<C>& acc, Task) {
    if (loop.tokens <= C::tokens / 2) multiply_first<C::tokens / 2>(loop, acc);
    else multiply_first<C::tokens>(loop, acc);
  }

 private:
  // With few tokens the widening is the limit, and under mma.sync the warps overlap it freely.
  template <int Tokens, class C>
  static INLINE void multiply_first(Mainloop<C>& loop, Accumulators<C>& acc) {
    if constexpr (Tokens <= 32) multiply_by_warp<Tokens>(loop, acc);
    else multiply_by_warpgroup<Tokens>(loop, acc);
  }

  // A stage is released as soon as it is in registers, so that its next copy starts early.
  template <int Tokens, class C>
  static INLINE void multiply_by_warp(Mainloop<C>& loop, Accumulators<C>& acc) {
    if (!loop.has_features) return loop.skip();
    constexpr int batch = Tokens <= 16 ? 4 : 1;  // pieces of each part that the registers hold
    const typename Own::template Reader<C> reader(loop.params);
#pragma unroll 1
    for (int step = 0; step < loop.steps; ++step, loop.at.advance()) {
      loop.shared.ring.wait(loop.at);
      const auto& x_tile = loop.shared.x[loop.at.stage];
      // Only K's last step can be short, and Producer::step_in_turn loads that one first.
      const int channels = step ? tile_k : loop.last_channels;
#pragma unroll
      for (int first = 0; first < tile_k; first += 64 * batch) {
        uint4 x[batch][Tokens / 8][2];  // 8 tokens by 32 channels each
        Piece<typename Own::Stored> pieces[batch][C::parts];
#pragma unroll
        for (int b = 0; b < batch; ++b) {
          const int channel = first + 64 * b;
#pragma unroll
          for (int part = 0; part < C::parts; ++part)
            pieces[b][part] = read_piece(loop, reader, part, channel);
#pragma unroll
          for (int i = 0; i < Tokens / 4; ++i) {
            const int byte = 2 * channel + i % 2 * 64 + lane_id() / 8 * 16;
            x[b][i / 2][i % 2] = load_fragment(x_tile.address(i / 2 * 8 + lane_id() % 8, byte));
          }
        }
        if (first + 64 * batch == tile_k) loop.shared.release(loop.at);
#pragma unroll
        for (int b = 0; b < batch; ++b) {
          const int channel = first + 64 * b;
          if (channel == tile_k / 2 && channel >= channels) break;
#pragma unroll
          for (int part = 0; part < C::parts; ++part)
            multiply_piece(acc[part], pieces[b][part], x[b]);
        }
      }
    }
  }

  template <int Count, class Piece, int Groups>
  static INLINE void multiply_piece(float (&acc)[Count], const Piece& piece,
                                    const uint4 (&x)[Groups][2]) {
    Fragment16x16 w[4];
    piece.widen(w);
#pragma unroll
    for (int s = 0; s < 4; ++s)
#pragma unroll
      for (int n = 0; n < Groups; ++n) {
        const uint4 two = x[n][s / 2];
        mma<Input>(reinterpret_cast<float(&)[4]>(acc[4 * n]), w[s],
                   s % 2 ? uint2{two.z, two.w} : uint2{two.x, two.y});
      }
  }

  // While the tensor cores have one piece, the next is widened and the one after it is read.
  template <int Tokens, class C>
  static INLINE void multiply_by_warpgroup(Mainloop<C>& loop, Accumulators<C>& acc) {
    const typename Own::template Reader<C> reader(loop.params);
#pragma unroll 1
    for (int step = 0; step < loop.steps; ++step, loop.at.advance()) {
      loop.wait_for_stage();
      const Descriptor x(loop.shared.x[uniform(loop.at.stage)]);
      auto next = read_piece(loop, reader, 0, 0);
#pragma unroll
      for (int i = 0; i < 4 * C::parts; ++i) {
        const auto piece = next;
        if (i + 1 < 4 * C::parts) next = read_piece(loop, reader, (i + 1) % 2, (i + 1) / 2 * 64);
        Fragment16x16 w[4];
        piece.widen(w);
        wgmma_fence();
#pragma unroll
        for (int s = 0; s < 4; ++s)
          wgmma<Input>(reinterpret_cast<float(&)[Tokens / 2]>(acc[i % 2]), w[s],
                       x.columns(i / 2 * 4 + s), true);
        wgmma_commit();
        wgmma_wait<1>();
      }
      wgmma_wait<0>(flat<C>(acc));
      loop.shared.release(loop.at);
    }
  }

  // A piece is 64 channels of a part.
  template <class C, class Reader>
  static INLINE auto read_piece(const Mainloop<C>& loop, const Reader& reader, int part, int channel) {
    Piece<typename Own::Stored> piece;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = part * part_rows + own_row() + 8 * r, byte = channel / 2 + lane_id() % 4 * 8;
      piece.codes[r] = loop.shared.w[loop.at.stage].template at<uint2>(row, byte);
    }
    piece.scales = reader.read(loop.shared.w_scales[loop.at.stage], part, channel);
    return piece;
  }

  template <class Stored>
  struct Piece {
    uint2 codes[2];  // 16 channels of each of the thread's two rows
    Stored scales;

    INLINE void widen(Fragment16x16 (&w)[4]) const {
      const typename Own::Factors factors(scales);
#pragma unroll
      for (int s = 0; s < 4; ++s) {
        const auto two = [&](int r, int late) {
          return factors.pair(s < 2 ? codes[r].x : codes[r].y, s % 2 * 2 + late, r);
        };
        w[s] = {two(0, 0), two(1, 0), two(0, 1), two(1, 1)};
      }
    }
  };
};

// A word's e2m1 codes p and p + 4, put where T has its lowest exponents. There they are their values
// times 2^-14 or 2^-126.
template <class T>
INLINE u32 tiny_e2m1_pair(u32 word, int p) {
  const u32 codes = word >> p / 2 * 8, low = p % 2 * 4;
  return same_type<T, f16> ? codes << 9 - low & 0x0e000e00 | codes << 12 - low & 0x80008000
                           : (codes & 0x000f000f << low) * (0x1040 >> low) & 0x81c081c0;
}

}  // namespace jc::gemm
