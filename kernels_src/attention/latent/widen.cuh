// Brings eight tokens of an 8-bit cache into a tile of 16 bits, with no buffer between.
//
// One warp does this, with four lanes for each token. TMA copies each token in two pieces to the
// end of the row group, all first pieces before all second ones. Widening then fills the group from
// its start, and reaches a piece only once that has been read.
#pragma once

#include "config.cuh"

namespace jc::latent {

template <class C>
class NarrowRows {
  static constexpr bool scaled = has_group_scales<typename C::Cached>;
  static constexpr int slabs = scaled ? rotated_slab : RowGroup::slabs;  // that are 8-bit
  static constexpr int slab_columns = RowGroup::slab_columns;

  // A token's first piece has its first four slabs, and the second has the rest and the scales.
  static constexpr int first_slabs = 4, first_bytes = first_slabs * slab_columns;
  static constexpr int token_bytes = scaled ? latent_channels + sizeof(float4) : key_channels;
  // It has room for either piece, and puts neighbouring tokens in different banks.
  static constexpr int pitch = 320;
  static constexpr int pieces_start = slabs * slab_stride - 2 * group_rows * pitch;
  static constexpr int read_ahead = 2;  // slabs

  // No slab may be written over a piece that some lane has yet to read.
  static_assert(pieces_start >= (first_slabs - 1 - read_ahead) * slab_stride);
  static_assert(pieces_start + group_rows * pitch >= (slabs - 1 - read_ahead) * slab_stride);

 public:
  INLINE NarrowRows(Tile& tile, Thread thread)
      : group(tile.groups[thread.warp]), row(thread.lane / 4), quarter(thread.lane % 4) {}

  // Starts the copies, which complete on `landed`, and arrives there. A null token gives zeros.
  INLINE void copy(const u8* token, Barrier& landed) const {
    if constexpr (scaled) {  // its rotated channels go straight to their place
      const u8* rotated = token + token_bytes + 32 * quarter;
#pragma unroll
      for (int byte = 0; byte < 32; byte += 16)
        copy_async(group.address(row, 2 * latent_channels + 32 * quarter + byte), rotated + byte,
                   token != nullptr);
      landed.expect_copies();
    }
    if (!token)
#pragma unroll
      for (int byte = 0; byte < pitch; byte += slab_columns)
        *reinterpret_cast<uint4*>(piece(0) + byte + 16 * quarter) =
            *reinterpret_cast<uint4*>(piece(1) + byte + 16 * quarter) = {};
    const int bytes = !token || quarter > 1 ? 0 : quarter ? token_bytes - first_bytes : first_bytes;
    landed.arrive_expecting(bytes);
    if (bytes)
      copy_bulk(shared_address(piece(quarter)), token + quarter * first_bytes, bytes, landed);
  }

  // Once they have landed.
  INLINE void widen() const {
    u32 scales[2] = {};  // in pairs
    if constexpr (scaled) {
      const float4 all = *reinterpret_cast<const float4*>(piece(1) + first_bytes);
      scales[0] = pack<bf16>(all.x, all.y);
      scales[1] = pack<bf16>(all.z, all.w);
    }
    uint4 bytes[slabs];
#pragma unroll
    for (int slab = -read_ahead; slab < slabs; ++slab) {
      if (const int next = slab + read_ahead; next < slabs) {
        const u8* source = piece(next >= first_slabs) + 16 * quarter +
                           (next < first_slabs ? next : next - first_slabs) * slab_columns;
        bytes[next] = *reinterpret_cast<const uint4*>(source);
        __syncwarp();
      }
      if (slab < 0) continue;
      const u32 scale = repeat_half(scales[slab / 4 % 2], slab / 2 % 2);
      at(slab, 0) = widen_eight(bytes[slab].x, bytes[slab].y, scale);
      at(slab, 16) = widen_eight(bytes[slab].z, bytes[slab].w, scale);
    }
  }

 private:
  INLINE u8* piece(int which) const {
    return reinterpret_cast<u8*>(&group) + pieces_start + (which * group_rows + row) * pitch;
  }

  INLINE uint4& at(int slab, int byte) const {
    return (&group.at(row, 32 * quarter + byte))[slab * slab_stride / sizeof(uint4)];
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

  RowGroup& group;
  const int row, quarter;
};

}  // namespace jc::latent
