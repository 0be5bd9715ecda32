// Split-KV: partial results, each over a part of a row's keys, and their merge. The order of the
// merge is fixed, so results repeat bit for bit.
#pragma once

#include "online_softmax.cuh"

namespace jc {

// One row's attention over some of its keys, not yet normalised. In shared memory, the padding
// also spreads a warp's stores over the banks.
template <int Channels>
struct alignas(16) Partial {
  float values[Channels];
  OnlineSoftmax softmax;
};

// The same in half the bytes: normalised, so that it is in range, and rounded to a 16-bit T.
template <class T, int Channels>
struct alignas(128) NarrowPartial {
  u16 values[Channels];
  OnlineSoftmax softmax;
};

// One thread's channels of a Partial, as `Quads` float4s. With more of them, a block that merges
// many rows waits for memory fewer times.
template <int Channels, int Quads>
struct Slice {
  static_assert(Channels % (4 * Quads) == 0, "the slices must cover a row exactly");
  static constexpr int quads = Quads;
  static constexpr u32 per_row = Channels / (4 * quads);

  float4 values[quads];
  OnlineSoftmax softmax;

  static INLINE int channel(int slice, int quad) { return 4 * (quad * per_row + slice); }

  static INLINE Slice empty() { return {{}, OnlineSoftmax::empty()}; }

  template <int Padded>
  static INLINE Slice load(const Partial<Padded>& partial, int slice) {
    Slice loaded{{}, partial.softmax};
#pragma unroll
    for (int q = 0; q < quads; ++q)
      loaded.values[q] = *reinterpret_cast<const float4*>(&partial.values[channel(slice, q)]);
    return loaded;
  }

  // It is widened only when it is added, so that no load waits for the one before.
  template <class T>
  struct Narrow {
    uint2 values[quads];
    OnlineSoftmax softmax;

    static INLINE Narrow empty() { return {{}, OnlineSoftmax::empty()}; }
  };

  template <class T>
  static INLINE Narrow<T> load(const NarrowPartial<T, Channels>& partial, int slice) {
    Narrow<T> loaded{{}, partial.softmax};
#pragma unroll
    for (int q = 0; q < quads; ++q)
      loaded.values[q] = *reinterpret_cast<const uint2*>(&partial.values[channel(slice, q)]);
    return loaded;
  }

  template <int Padded>
  INLINE void store(Partial<Padded>& partial, int slice) const {
#pragma unroll
    for (int q = 0; q < quads; ++q)
      *reinterpret_cast<float4*>(&partial.values[channel(slice, q)]) = values[q];
    if (slice == 0) partial.softmax = softmax;
  }

  template <class Output>
  INLINE void store_output(Output* row, int slice) const {
#pragma unroll
    for (int q = 0; q < quads; ++q) store_four(row + channel(slice, q), values[q]);
  }

  INLINE void multiply(float f) {
#pragma unroll
    for (float4& v : values) v = {v.x * f, v.y * f, v.z * f, v.w * f};
  }

  // Its maximum must not be above this one's.
  INLINE void add(const Slice& other) {
    const float w = softmax.add(other.softmax);
#pragma unroll
    for (int q = 0; q < quads; ++q) {
      const float4 a = values[q], b = other.values[q];
      values[q] = {a.x + w * b.x, a.y + w * b.y, a.z + w * b.z, a.w + w * b.w};
    }
  }

  template <class T>
  INLINE void add(const Narrow<T>& other) {
    const float w = softmax.add(other.softmax) * other.softmax.sum;
#pragma unroll
    for (int q = 0; q < quads; ++q) {
      const float4 a = values[q];
      const float2 low = unpack<T>(other.values[q].x), high = unpack<T>(other.values[q].y);
      values[q] = {a.x + w * low.x, a.y + w * low.y, a.z + w * high.x, a.w + w * high.y};
    }
  }

  // Merges `count` partial results, with `Batch` of them in flight.
  template <int Batch, class PartialAt>
  static INLINE Slice merge(int count, int slice, PartialAt partial_at) {
    using Part = decltype(load(partial_at(0), slice));
    Slice total = empty();
#pragma unroll 1
    for (int first = 0; first < count; first += Batch) {
      Part parts[Batch];
      float largest = lowest_float;
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        parts[i] = first + i < count ? load(partial_at(first + i), slice) : Part::empty();
#pragma unroll
      for (const Part& part : parts) largest = fmaxf(largest, part.softmax.max);
      total.multiply(total.softmax.raise(largest));
#pragma unroll
      for (const Part& part : parts) total.add(part);
    }
    return total;
  }
};

}  // namespace jc
