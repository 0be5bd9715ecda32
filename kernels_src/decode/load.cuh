// The producer warp: follows the page table and keeps the ring of K and V tiles full.
#pragma once

#include "schedule.cuh"

namespace jc::decode {

// Each lane looks up one box, so that one wait for the table serves 32 copies. A box that lies
// wholly past the request's end is not copied, since its table entry may be anything.
template <class C>
INLINE void load_segment(const KvCache& cache, int kv_head, Segment segment, Shared<C>& shared,
                         typename Shared<C>::Cursor& cursor) {
  using Tile = typename C::Tile;
  const int box_bytes = 2 * cache.box_tokens * Tile::slabs * Tile::slab_bytes;
  const int batch_tokens = warp_size * cache.box_tokens;
  const u64 policy = evict_first();

  for (int batch = segment.begin; batch < segment.end; batch += batch_tokens) {
    const int token = batch + lane_id() * cache.box_tokens;
    const bool wanted = token < segment.end;
    const auto place = wanted ? cache.locate(segment.request, token) : KvCache::Place{};

    for (int tile = batch; tile < min(segment.end, batch + batch_tokens); tile += C::tile_tokens) {
      const int row = token - tile;
      const bool mine = wanted && 0 <= row && row < C::tile_tokens;
      const int bytes = __popc(__ballot_sync(whole_warp, mine)) * box_bytes;
      Barrier& full = shared.pipeline.acquire(cursor, bytes);
      if (mine) {
        const auto copy = [&](const TensorMap& map, const Tile& into, int page) {
#pragma unroll
          for (int slab = 0; slab < Tile::slabs; ++slab)
            map.load(into.box_address(row, slab), full, policy, slab * Tile::slab_columns,
                     place.token, kv_head, page);
        };
        copy(cache.k, shared.stages[cursor.stage].k, place.k_page);
        copy(cache.v, shared.stages[cursor.stage].v, place.v_page);
      }
      cursor.advance();
    }
  }
}

}  // namespace jc::decode
