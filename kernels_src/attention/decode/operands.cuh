// Brings Q, K and V into the registers that the tensor cores read.
//
// Tokens lie on the MMA's M side and rows on its N side: S' = K Q' and O' = V' P'. A lane holds two
// rows of a row tile's results, `fragment_column()` and the next.
#pragma once

#include "../../common/mma.cuh"
#include "history.cuh"

namespace jc::decode {

// Of 16 channels of a 16-bit key, a lane gets 2t, 2t + 1, 2t + 8 and 2t + 9. Of an 8-bit key it
// gets 4t to 4t + 3. A dot product does not mind the order, so Q is read in the same one.
template <class C>
INLINE int key_channel(int fragment, int half) {
  const int column = fragment_column();
  return 16 * fragment + (C::cache_8bit ? 2 * (column + half) : column + 8 * half);
}

// Likewise the transposing load leaves 8-bit V channels in pairs.
template <class C>
INLINE int value_channel(int fragment, int half) {
  return 16 * fragment + (C::cache_8bit ? 2 * fragment_row() + half : fragment_row() + 8 * half);
}

// What a lane gives to load 32 bytes of each of the 16 tokens from `first`.
template <class Tile>
INLINE u32 span_address(const Tile& tile, int first, int span) {
  return tile.address(first + lane_id() % 16, 32 * span + lane_id() / 16 * 16);
}

template <class C, class Visit>
INLINE void for_each_key_fragment(const typename C::Tile& k, int first, Visit visit) {
#pragma unroll
  for (int span = 0; span < C::spans; ++span) {
    const Fragment16x16 raw = load_fragment(span_address(k, first, span));
    if constexpr (C::cache_8bit) {
      const auto wide = [](u32 top, u32 bottom) {
        const auto widened = widen<typename C::Cached, false>;
        const uint2 t = widened(top), b = widened(bottom);
        return Fragment16x16{t.x, b.x, t.y, b.y};
      };
      visit(2 * span, wide(raw.x, raw.y));
      visit(2 * span + 1, wide(raw.z, raw.w));
    } else {
      visit(span, raw);
    }
  }
}

// `range` counts from `first`. Slots outside it are zeroed, since they may hold NaN, and a
// weight of zero times NaN is NaN.
template <class C, class Visit>
INLINE void for_each_value_fragment(const typename C::Tile& v, int first, SlotRange<C> range,
                                    Visit visit) {
  const auto keep = [&](int slot) {
    if (same_type<typename C::Cached, i8>) return ~0u;
    return (range.holds(slot) ? 0xffffu : 0) | (range.holds(slot + 1) ? 0xffff0000 : 0);
  };
  const u32 early = keep(fragment_column()), late = keep(fragment_column() + 8);
  constexpr int spans = C::spans / C::channel_warps;
  const u32 to_own_channels = C::channel_warp() * (sizeof(v.bytes) / C::channel_warps);
#pragma unroll
  for (int span = 0; span < spans; ++span) {
    Fragment16x16 raw = load_fragment_transposed(span_address(v, first, span) + to_own_channels);
    raw = {raw.x & early, raw.y & early, raw.z & late, raw.w & late};
    if constexpr (C::cache_8bit) {
      // A register holds two channels of two tokens, token by token; regroup it by channel.
      const auto wide = [](u32 left, u32 right) {
        const auto widened = widen<typename C::Cached, true>;
        const uint2 l = widened(left), r = widened(right);
        return Fragment16x16{l.x, l.y, r.x, r.y};
      };
      visit(2 * span, wide(raw.x, raw.z));
      visit(2 * span + 1, wide(raw.y, raw.w));
    } else {
      visit(span, raw);
    }
  }
}

// Q for a tile of 8 rows. Under position shift a second set of fragments follows: see shift.cuh.
template <class C>
struct Queries {
  uint2 fragments[(C::position_shift ? 2 : 1) * C::fragments];
  float logit_scale[2];

  // `row` is the tile's row `fragment_row()`, or null where there is none.
  INLINE void load(const typename C::Arguments& params, const u16* row, float scale) {
#pragma unroll
    for (int f = 0; f < C::fragments; ++f) {
      const auto own = [&](int half) {
        return *reinterpret_cast<const u32*>(row + key_channel<C>(f, half));
      };
      const bool exists = row && 16 * f < C::head_dim;
      fragments[f] = exists ? uint2{own(0), own(1)} : uint2{0, 0};
      if constexpr (C::position_shift) {
        const auto other = [&](int half) {
          return partners(params.rope, row, key_channel<C>(f, half));
        };
        fragments[C::fragments + f] = exists ? uint2{other(0), other(1)} : uint2{0, 0};
      }
    }
    logit_scale[0] = logit_scale[1] = scale * log2_e;
    if constexpr (!same_type<typename C::Operand, typename C::Activation>) convert();
  }

 private:
  // The partners of two channels, negated where they lead their pair.
  static INLINE u32 partners(const Rope& rope, const u16* row, int first) {
    const auto one = [&](int channel) -> u32 {
      return row[rope.partner(channel)] ^ (rope.leads(channel) ? 0 : 0x8000);
    };
    return first < rope.channels ? one(first) | one(first + 1) << 16 : 0;
  }

  // bf16 to f16 with no loss: a power of two puts each row's largest value just under 2^15.
  INLINE void convert() {
    constexpr u32 exponents = 0x7f807f80;
    u32 largest = 0;
#pragma unroll
    for (const uint2 q : fragments)
      largest = __vmaxu2(largest, __vmaxu2(q.x & exponents, q.y & exponents));
    largest = max_of_lanes<1, 4>(max(largest >> 16, largest & 0xffff));
    const int shift = max(int(largest >> 7) - 127 - 14, -126);
    const auto power_of_two = [](int n) { return __int_as_float((127 + n) << 23); };

    const auto narrow = [up = power_of_two(-shift)](u32 pair) {
      const float2 q = unpack<bf16>(pair);
      return pack<f16>(q.x * up, q.y * up);
    };
#pragma unroll
    for (uint2& q : fragments) q = {narrow(q.x), narrow(q.y)};
#pragma unroll
    for (int r = 0; r < 2; ++r)
      logit_scale[r] *= power_of_two(__shfl_sync(whole_warp, shift, 4 * (fragment_column() + r)));
  }
};

}  // namespace jc::decode
