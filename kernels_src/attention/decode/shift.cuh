// Position shift: the cache holds K unrotated, and each step rotates it as it is read.
//
// A channel's partner may lie in another lane. So K is never rotated as such:
//
//     rotated(k) . q  =  (k cos) . q  +  (k sin) . q'
//
// where q' holds each channel's partner, and both products go to the tensor cores.
#pragma once

#include "operands.cuh"

namespace jc::decode {

// All consumer threads call this, since the frequencies may follow the request's length.
template <class C>
INLINE void prepare_rope_channels(const RotaryParams& params, Request request, Shared<C>& shared) {
  const Rope& rope = params.rope;
  for (int channel = threadIdx.x; channel < C::fragments * 16; channel += C::consumer_threads) {
    RopeChannel rotary{0, 1};
    if (channel < rope.channels) {
      const int pair = rope.pair_of(channel);
      const double turns = rope.turns(rope.frequencies[pair], pair, request.rotary_length(params));
      rotary = {u32(__double2ull_rn(turns * 0x1p32)), rope.magnitude};
    }
    shared.channels[channel] = rotary;
  }
  ConsumerBarrier<C>::sync();
}

struct RotatedKeys {
  Fragment16x16 cos, sin;
};

// `positions` are those of the lane's two tokens.
template <class C>
INLINE RotatedKeys rotate_keys(Fragment16x16 keys, int fragment, int2 positions,
                               const RopeChannel* channels) {
  using Operand = typename C::Operand;
  const auto times = [](float key, RopeChannel rotary, int position) {
    float sin, cos;
    __sincosf(int(rotary.turns * position) * (3.14159265358979f * 0x1p-31f), &sin, &cos);
    return float2{key * rotary.magnitude * cos, key * rotary.magnitude * sin};
  };
  const auto quarter = [&](u32 pair, int half, int position) {
    const RopeChannel* rotary = channels + key_channel<C>(fragment, half);
    const float2 key = unpack<Operand>(pair);
    const float2 low = times(key.x, rotary[0], position), high = times(key.y, rotary[1], position);
    return uint2{pack<Operand>(low.x, high.x), pack<Operand>(low.y, high.y)};
  };
  const uint2 x = quarter(keys.x, 0, positions.x), y = quarter(keys.y, 0, positions.y);
  const uint2 z = quarter(keys.z, 1, positions.x), w = quarter(keys.w, 1, positions.y);
  return {{x.x, y.x, z.x, w.x}, {x.y, y.y, z.y, w.y}};
}

}  // namespace jc::decode
