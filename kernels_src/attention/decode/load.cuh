// The producer warps: they follow the page table and keep the ring of K and V tiles full.
//
// The table is not read for slots outside a range, since its entries there may be anything.
#pragma once

#include "schedule.cuh"

namespace jc::decode {

template <class C>
class Producer {
  using Tile = typename C::Tile;

 public:
  INLINE Producer(const KvCache& cache, const Params& params, int kv_head, Shared<C>& shared)
      : cache(cache), params(params), kv_head(kv_head), shared(shared) {}

  INLINE void load(Request request, SlotRange<C> range) {
    if constexpr (C::tma) load_boxes(request, range); else load_tokens(request, range);
  }

 private:
  // Each lane looks up one box, so that one wait for the table serves 32 copies.
  INLINE void load_boxes(Request request, SlotRange<C> range) {
    const int box_bytes = 2 * cache.box_tokens * Tile::slabs * Tile::slab_bytes;
    const int batch_tokens = warp_size * cache.box_tokens;
    const u64 policy = evict_first();

    for (int batch = range.first_tile(); batch < range.end; batch += batch_tokens) {
      const int slot = batch + lane_id() * cache.box_tokens;
      const bool wanted = range.meets(slot, cache.box_tokens);
      const auto place = wanted ? cache.locate(request.index, slot) : KvCache::Place{};

      for (int tile = batch; tile < min(range.end, batch + batch_tokens); tile += C::tile_tokens) {
        const int row = slot - tile;
        const bool mine = wanted && 0 <= row && row < C::tile_tokens;
        const int bytes = __popc(__ballot_sync(whole_warp, mine)) * box_bytes;
        Barrier& full = acquire(request, range.from(tile));
        if (lane_id() == 0) full.arrive_expecting(bytes);
        __syncwarp();
        if (mine) {
          const auto& [k, v] = shared.stages[cursor.stage];
          cache.k_map.load_rows(k, row, full, policy, place.token, kv_head, place.k_page);
          cache.v_map.load_rows(v, row, full, policy, place.token, kv_head, place.v_page);
        }
        cursor.advance();
      }
    }
  }

  // Each lane looks up one token, and then the warp copies them 16 bytes a lane.
  INLINE void load_tokens(Request request, SlotRange<C> range) {
    constexpr int warp_tokens = C::tile_tokens / C::producer_warps, pieces = 2 * C::spans;
    const int first_row = (warp_id() - C::consumer_warps) * warp_tokens;

    for (int tile = range.first_tile(); tile < range.end; tile += C::tile_tokens) {
      const int slot = tile + first_row + lane_id();
      const u8 *k = nullptr, *v = nullptr;
      if (lane_id() < warp_tokens && range.holds(slot)) {
        const auto place = cache.locate(source_beam(request, slot), slot);
        k = cache.k.row(place.k_page, kv_head, place.token);
        v = cache.v.row(place.v_page, kv_head, place.token);
      }

      Barrier& full = acquire(request, range.from(tile));
#pragma unroll 4
      for (int first = 0; first < warp_tokens * pieces; first += warp_size) {
        const u32 piece = first + lane_id(), token = piece / pieces, byte = piece % pieces * 16;
        const auto copy = [&](const u8* mine, const Tile& into) {
          const auto* row = reinterpret_cast<const u8*>(__shfl_sync(whole_warp, u64(mine), token));
          const u8* source = row && byte < C::token_bytes ? row + byte : nullptr;
          if (token < warp_tokens)
            copy_async(into.address(first_row + token, byte), source, source != nullptr);
        };
        copy(k, shared.stages[cursor.stage].k);
        copy(v, shared.stages[cursor.stage].v);
      }
      full.arrive_after_copies();
      cursor.advance();
    }
  }

  // The beam whose cache has this token. A beam always has its own new one.
  INLINE int source_beam(Request request, int token) const {
    if (!C::beams || token >= request.first_new()) return request.index;
    const int beam = params.indirection[request.index * params.indirection_stride + token];
    return request.index - request.index % params.beams + clamp(beam, 0, params.beams - 1);
  }

  // Old tokens are read while `append` still runs. A tile with new ones must wait for it.
  INLINE Barrier& acquire(Request request, SlotRange<C> tile) {
    if (params.after_append && tile.token_offset + C::tile_tokens > request.first_new())
      wait_for_previous_kernel();
    return shared.pipeline.acquire(cursor);
  }

  const KvCache& cache;
  const Params& params;
  const int kv_head;
  Shared<C>& shared;
  typename Shared<C>::Cursor cursor;
};

}  // namespace jc::decode
