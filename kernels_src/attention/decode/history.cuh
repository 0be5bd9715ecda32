// Which cache slots a request attends to. Only their tiles are read.
#pragma once

#include "config.cuh"

namespace jc::decode {

// Consecutive tokens in the slots [begin, end). Tiles start at multiples of their size.
template <class C>
struct SlotRange {
  int begin, end;
  int token_offset;  // from a slot to its token

  INLINE bool holds(int slot) const { return slot < end && (starts_a_tile || slot >= begin); }
  INLINE bool meets(int slot, int slots) const {
    return slot < end && (starts_a_tile || slot + slots > begin);
  }

  INLINE int first_tile() const { return begin & -C::tile_tokens; }
  INLINE int tiles() const {
    return begin < end ? ceil_div(end - first_tile(), C::tile_tokens) : 0;
  }

  // The part in its tiles [first, stop), which may lie outside it.
  INLINE SlotRange cut(int first, int stop) const {
    const auto slot = [&](int tile) { return first_tile() + tile * C::tile_tokens; };
    return {max(begin, slot(first)), min(end, slot(stop)), token_offset};
  }

  // The same tokens, with the slots counted from `origin`.
  INLINE SlotRange from(int origin) const {
    return {begin - origin, end - origin, token_offset + origin};
  }

 private:
  static constexpr bool starts_a_tile = !C::window && !C::cyclic;
};

// One range; or in a cyclic window the sink tokens, and the ring before and after it wraps.
template <class C>
class History {
 public:
  INLINE History(const Params& params, Request request) {
    const int first = C::window ? max(request.first_new() + 1 - params.window, 0) : 0;
    if constexpr (C::cyclic) {
      const CyclicWindow& window = params.cyclic;
      const int sinks = window.sink_tokens;
      const int oldest = max(first, sinks + max(request.length - window.size, 0));
      const int begin = window.slot_of(oldest), end = begin + request.length - oldest;
      const int wrap = window.ring_end() - window.ring_begin();
      ranges[0] = {first, min(sinks, request.length), 0};
      ranges[1] = {begin, min(end, window.ring_end()), oldest - begin};
      ranges[2] = {window.ring_begin(), end - wrap, oldest - begin + wrap};
    } else {
      ranges[0] = {first, request.length, 0};
    }
  }

  // An empty request counts as one tile, so that a block writes its zeros.
  INLINE int tiles() const {
    int total = 0;
#pragma unroll
    for (const SlotRange<C>& range : ranges) total += range.tiles();
    return max(total, 1);
  }

  // Visits what each range has in the history's tiles [first, stop).
  template <class Visit>
  INLINE void for_each_range(int first, int stop, Visit visit) const {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      SlotRange<C> range = ranges[0];  // a variable index would move the ranges out of registers
#pragma unroll
      for (int other = 1; other < count; ++other)
        if (other == i) range = ranges[other];
      const SlotRange<C> part = range.cut(first, stop);
      if (part.begin < part.end) visit(part);
      first -= range.tiles();
      stop -= range.tiles();
    }
  }

 private:
  static constexpr int count = C::cyclic ? 3 : 1;
  SlotRange<C> ranges[count];
};

}  // namespace jc::decode
