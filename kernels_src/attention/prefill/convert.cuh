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
    const auto to = rings.ready.after(tiles++);
    if (!H::converted && !needs_clearing && !gathered) return;
    const auto from = rings.copied.after(copies++);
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

  // A team of 8 lanes goes down a strip of 16 channels, 8 rows at a time. The swizzle has that
  // period, so the addresses differ only by constants. Strips are cut so that teams get equal work.
  static INLINE void widen(Copy& copy, Tile& tile) {
    constexpr int teams = threads / 8, across = H::channels / 16;
    constexpr int down = clamp(teams / (across & -across), 1, C::tile_kv / 8);
    constexpr int steps = C::tile_kv / 8 / down;
    constexpr int ahead = clamp(IsV ? 3 : 1, 1, steps);  // loads, as far as the registers allow
#pragma unroll 1
    for (u32 first = 0; first < across * down; first += teams) {
      const u32 own = opaque(threadIdx.x) % threads, strip = first + own / 8;
      if (across * down % teams && strip >= across * down) break;
      const u32 row = strip / across * 8 * steps + own % 8, channel = strip % across * 16;
      const uint4* from = &copy.at(row, channel);
      uint4 *low = &tile.at(row, 2 * channel), *high = &tile.at(row, 2 * channel + 16);
      constexpr int from_step = 8 * Copy::slab_bytes / 16, to_step = 8 * Tile::slab_bytes / 16;
      uint4 loaded[ahead];
#pragma unroll
      for (int i = 0; i < ahead; ++i) loaded[i] = from[i * from_step];
#pragma unroll
      for (int i = 0; i < steps; ++i) {
        const uint4 narrow = loaded[i % ahead];
        low[i * to_step] = widen_eight(narrow.x, narrow.y);
        high[i * to_step] = widen_eight(narrow.z, narrow.w);
        if (i + ahead < steps) loaded[i % ahead] = from[(i + ahead) * from_step];
      }
    }
  }

  static INLINE uint4 widen_eight(u32 first, u32 second) {
    const auto to_operand = [](u32 halves) {
      if constexpr (same_type<typename H::Operand, f16>) return halves;
      const float2 pair = unpack<f16>(halves);
      return pack<bf16>(pair.x, pair.y);
    };
    const uint2 a = jc::widen<typename H::StoredType, false>(first);
    const uint2 b = jc::widen<typename H::StoredType, false>(second);
    return {to_operand(a.x), to_operand(a.y), to_operand(b.x), to_operand(b.y)};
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
  u32 tiles = 0, copies = 0;  // so far. Counts take fewer registers than cursors.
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
