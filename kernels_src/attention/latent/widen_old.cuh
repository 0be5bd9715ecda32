// Brings a row of an 8-bit cache into a tile of 16 bits, with no buffer between.
//
// Four lanes have a row. Each copies its 16 bytes of every slab to where the first half of their
// widened form will be, and later widens them in place. So no lane waits for another's copies.
#pragma once

#include "config.cuh"

namespace jc::latent {

template <class C>
class NarrowRow {
  static constexpr bool scaled = has_group_scales<typename C::Cached>;
  static constexpr int narrow_slabs = scaled ? rotated_slab : RowGroup::slabs;

 public:
  INLINE NarrowRow(Tile& tile, int row)
      : first_half(&tile.at(row, 32 * quarter())), second_half(&tile.at(row, 32 * quarter() + 16)) {}

  // A null token gives zeros.
  INLINE void start_copy(const u8* token) const {
    const auto copy = [&](const uint4& piece, const void* source) {
      copy_async(shared_address(&piece), source, token != nullptr);
    };
#pragma unroll
    for (int slab = 0; slab < narrow_slabs; ++slab)
      copy(in_slab(first_half, slab), token + slab * RowGroup::slab_columns + 16 * quarter());
    if constexpr (scaled) {
      const auto* parts = reinterpret_cast<const ScaledToken*>(token);
      copy(*second_half, parts->scales);
      copy(in_slab(first_half, rotated_slab), parts->rotated + 16 * quarter());
      copy(in_slab(second_half, rotated_slab), parts->rotated + 16 * quarter() + 8);
    }
  }

  // Once the copies have landed.
  INLINE void widen() const {
    const uint4 scales = scaled ? *second_half : uint4{};
    uint4 next = *first_half;
#pragma unroll
    for (int slab = 0; slab < narrow_slabs; ++slab) {
      const uint4 bytes = next;
      if (slab + 1 < narrow_slabs) next = in_slab(first_half, slab + 1);
      const u32 bits = slab < 2 ? scales.x : slab < 4 ? scales.y : slab < 6 ? scales.z : scales.w;
      const u32 scale = pack<bf16>(__uint_as_float(bits), __uint_as_float(bits));
      in_slab(first_half, slab) = widen_eight(bytes.x, bytes.y, scale);
      in_slab(second_half, slab) = widen_eight(bytes.z, bytes.w, scale);
    }
  }

 private:
  static INLINE int quarter() { return opaque(threadIdx.x) % 4; }

  static INLINE uint4& in_slab(uint4* piece, int slab) {
    return piece[slab * slab_stride / sizeof(uint4)];
  }

  static INLINE uint4 widen_eight(u32 low, u32 high, u32 scale) {
    const uint2 a = widen_four(low, scale), b = widen_four(high, scale);
    return {a.x, a.y, b.x, b.y};
  }

  static INLINE uint2 widen_four(u32 four, u32 scale) {
    if constexpr (same_type<typename C::Activation, f16>) return jc::widen<e4m3, false>(four);
    else return {to_bf16<0x9180>(four, scale), to_bf16<0xb3a2>(four, scale)};
  }

  // No instruction does this. `Selector` sign-extends two of the bytes. With their exponents and
  // mantissas moved to bfloat16's, they are the values times 2^-120, subnormal ones too.
  template <u32 Selector>
  static INLINE u32 to_bf16(u32 four, u32 scale) {
    constexpr u32 two_to_120 = 0x7b807b80;
    u32 pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(four), "n"(Selector));
    pair = multiply_pairs<bf16>(pair << 4 & 0x87f087f0, two_to_120);
    return scaled ? multiply_pairs<bf16>(pair, scale) : pair;
  }

  uint4 *const first_half, *const second_half;  // of this lane's 32 bytes of the first slab
};

}  // namespace jc::latent
