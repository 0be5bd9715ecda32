// Rotary position embedding.
#pragma once

#include "../common/base.cuh"

namespace jc {

struct Rope {
  static constexpr int max_pairs = 128;

  int channels;     // that rotate; the rest pass through
  int interleaved;  // a pair is two neighbours (GPT-J), and not a channel of each half (NeoX)
  int vision_start, vision_length;
  int trained_length;
  float magnitude;
  double dynamic_factor;  // 0 unless the base grows with the length

  // In full turns a position. float32 would be a hundredth of a radian off at 100,000 tokens.
  struct Frequency {
    double within, beyond;  // for a request within the trained length, and for a longer one
  } frequencies[max_pairs];

  INLINE int pair_of(int channel) const {
    return interleaved ? channel / 2 : leads(channel) ? channel : partner(channel);
  }

  // A pair's leading channel x and its partner y become x cos - y sin, and y cos + x sin.
  INLINE bool leads(int channel) const {
    return interleaved ? channel % 2 == 0 : channel < channels / 2;
  }

  INLINE int partner(int channel) const {
    return interleaved ? channel ^ 1 : channel + (leads(channel) ? channels : -channels) / 2;
  }

  // The tokens of an image share one position.
  INLINE int effective(int position) const {
    return position <= vision_start ? position : max(position - vision_length, vision_start) + 1;
  }

  INLINE double turns(Frequency frequency, int pair, int length) const {
    if (length <= trained_length) return frequency.within;
    if (dynamic_factor == 0) return frequency.beyond;
    const double growth = dynamic_factor * length / trained_length - dynamic_factor + 1;
    return frequency.beyond * exp2(log2(growth) * -2 * pair / (channels - 2));
  }
};

}  // namespace jc
