// The converter warps, which stand between the copies and the consumers.
//
// They widen 8-bit tiles, or transpose an e4m3 V, which wgmma cannot. They also zero V's rows past
// a request's ends: those may hold NaN, and a weight of zero times NaN is NaN.
#pragma once

#include "config.cuh"

namespace jc::prefill {

template <class C, class H, bool IsV>
class Converter {
  using Copy = typename H::Copy;
  using Tile = typename H::Tile;
  static constexpr int warps = converter_warps<C, IsV>, threads = warps * warp_size;

 public:
  INLINE Converter(Buffers<C, H>& buffers, Rings<C, H>& rings) : buffers(buffers), rings(rings) {}

  INLINE void pass(const WorkTile& work, int key, bool gathered) {
    const bool needs_clearing = IsV && !gathered && !work.template has_only_valid_keys<C>(key);
    const auto to = ready.next();
    if (!H::converted && !needs_clearing && !gathered) return;
    const auto from = copied.next();
    Tile& tile = buffers.tiles[to.stage];

    rings.copied.wait(from);
    if constexpr (H::converted) {
      Copy& copy = buffers.copies[from.stage];
      if (needs_clearing) {
        clear(copy, work, key);
        sync();
      }
      rings.ready.acquire(to);
      if constexpr (H::conversion == Conversion::widen) widen(copy, tile);
      else transpose(copy, tile);
    } else if (needs_clearing) {
      clear(tile, work, key);
    }
    fence_proxy_async();
    rings.copied.release(from, true);
    sync();
    if (thread() == 0) rings.ready.full[to.stage].arrive();
  }

 private:
  static INLINE u32 thread() { return threadIdx.x % threads; }
  static INLINE void sync() { WarpGroupBarrier<IsV ? 1 : 6, threads>::sync(); }

  static INLINE void clear(Copy& copy, const WorkTile& work, int key) {
    clear_rows(copy, 0, clamp(work.valid_begin - key, 0, C::tile_kv));
    clear_rows(copy, clamp(work.valid_end - key, 0, C::tile_kv), C::tile_kv);
  }

  // The swizzle keeps a row's bytes within the row, so each slab has one run to clear.
  static INLINE void clear_rows(Copy& copy, int begin, int end) {
    constexpr int pieces = Copy::slab_bytes / 16;
#pragma unroll 1
    for (int i = begin * pieces + thread(); i < end * pieces; i += threads)
#pragma unroll
      for (int slab = 0; slab < Copy::slabs; ++slab)
        reinterpret_cast<uint4*>(copy.bytes[slab])[i] = {};
  }

  static INLINE void widen(Copy& copy, Tile& tile) {
    const auto four = [](u32 narrow) {
      const uint2 wide = jc::widen<typename H::StoredType, false>(narrow);
      if constexpr (same_type<typename H::Operand, f16>) return wide;
      const float2 low = unpack<f16>(wide.x), high = unpack<f16>(wide.y);
      return uint2{pack<bf16>(low.x, low.y), pack<bf16>(high.x, high.y)};
    };
    // A thread keeps to a few rows, and loads each piece while it widens the one before.
    constexpr u32 across = threads > C::tile_kv ? threads / C::tile_kv : 1;
    static_assert(threads % C::tile_kv == 0 || C::tile_kv % threads == 0);
#pragma unroll 1
    for (u32 row = opaque(thread()) % C::tile_kv; row < C::tile_kv; row += threads) {
      const u32 first = across > 1 ? thread() / C::tile_kv * 16 : 0;
      uint4 next = copy.at(row, first);
#pragma unroll(warps == 4 ? 8 : 2)
      for (u32 offset = 0; offset < H::channels; offset += 16 * across) {
        const u32 byte = first + offset;
        if (byte >= H::channels) break;
        const uint4 narrow = next;
        if (byte + 16 * across < H::channels) next = copy.at(row, byte + 16 * across);
        const uint2 x = four(narrow.x), y = four(narrow.y), z = four(narrow.z), w = four(narrow.w);
        tile.at(row, 2 * byte) = {x.x, x.y, y.x, y.y};
        tile.at(row, 2 * byte + 16) = {z.x, z.y, w.x, w.y};
      }
    }
  }

  // Of each 16 tokens, bytes 4t to 4t + 3 get 2t, 2t + 1, 2t + 8 and 2t + 9: the ones whose weights
  // a lane has. Of each 16 channels, the even ones come first.
  static INLINE void transpose(const Copy& copy, Tile& tile) {
    constexpr int across = H::channels / 16, batch = across % 4 == 0 ? 4 : across % 2 == 0 ? 2 : 1;
    const u32 lane = lane_id();
#pragma unroll 1
    for (u32 i = thread() / warp_size; i < C::tile_kv / 32 * across / batch; i += warps) {
      const u32 token = i / (across / batch) * 32, channel = i % (across / batch) * batch * 16;
      Fragment16x16 loaded[batch];
#pragma unroll
      for (int f = 0; f < batch; ++f)
        loaded[f] = load_fragment_transposed(copy.address(token + lane, channel + 16 * f));
#pragma unroll
      for (int f = 0; f < batch; ++f) {
        const auto [a, c, b, d] = loaded[f];
        store_fragment(tile.address(channel + 16 * f + lane % 16, token + lane / 16 * 16),
                       {__byte_perm(a, b, 0x6420), __byte_perm(a, b, 0x7531),
                        __byte_perm(c, d, 0x6420), __byte_perm(c, d, 0x7531)});
      }
    }
  }

  Buffers<C, H>& buffers;
  Rings<C, H>& rings;
  typename Pipeline<C::stages>::Cursor ready;
  typename Pipeline<Buffers<C, H>::copy_stages>::Cursor copied;
};

template <bool Keys, bool Values, class C>
INLINE void convert(Shared<C>& shared, bool gathered) {
  Converter<C, typename C::K, false> keys(shared.k, shared.k_rings);
  Converter<C, typename C::V, true> values(shared.v, shared.v_rings);
  shared.for_each_work_tile([&](const WorkTile& work, u32) {
#pragma unroll 1
    for (int key = work.last_key; key >= work.first_key; key -= C::tile_kv) {
      if constexpr (Keys) keys.pass(work, key, gathered);
      if constexpr (Values) values.pass(work, key, gathered);
    }
  });
}

}  // namespace jc::prefill
