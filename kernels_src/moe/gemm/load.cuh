// The producer warps. One thread drives TMA; all of them gather routed rows and block scales.
#pragma once

#include "schedule.cuh"

namespace jc::gemm {

template <class C>
class Producer {
  using Format = typename C::Format;
  using XTile = typename C::XTile;
  static constexpr int rows_at_once = warpgroup_threads / 8;  // 8 threads copy 128 bytes
  static constexpr int own_rows = C::tokens / rows_at_once;

  struct Sources {
    const u8* next[own_rows];
    u32 exist = 0;  // a bit for each
  };

 public:
  INLINE Producer(const Params& params, Shared<C>& shared) : params(params), shared(shared) {}

  INLINE void run() {
    Schedule<C> schedule(params);
    Pipeline<2>::Cursor work_at;
    for (int tile_index = blockIdx.x / C::cluster;; tile_index += gridDim.x / C::cluster) {
      const WorkTile work = schedule.at(tile_index);
      if (thread() == 0) {
        Barrier& described = shared.work_ring.acquire(work_at);
        shared.work_tiles[work_at.next().stage] = work;
        described.arrive();
      }
      __syncwarp();
      if (work.expert < 0) break;
      load(work);
    }
    // The other block of a pair arrives at this one's barriers, so this one must not exit first.
    if constexpr (C::paired)
      for (int left = C::stages; left--;) shared.ring.acquire(at.next());
    if constexpr (C::threads_copy) wait_for_copies();
  }

 private:
  static INLINE int thread() { return threadIdx.x % warpgroup_threads; }

  // The row of X behind a row of the tile; -1 for none. Padding's routes are never read.
  INLINE int source_of(const WorkTile& work, int token) const {
    const int row = work.first_row + token;
    if (row >= work.stop_row) return -1;
    const int source = C::routed ? params.route_map[row] : row;
    return source < params.x_rows ? source : -1;
  }

  INLINE void load(const WorkTile& work) {
    Sources sources;
    if constexpr (C::routed)
#pragma unroll
      for (int i = 0; i < own_rows; ++i) {
        const int row = source_of(work, i * rows_at_once + thread() / 8);
        sources.next[i] = params.x + row * params.x_stride + thread() % 8 * 16;
        sources.exist |= (row >= 0) << i;
      }
    const int scaled = Format::block_scales ? source_of(work, thread()) : -1;

#pragma unroll 1
    for (int step = 0; step < ceil_div(params.k, C::tile_k); ++step, at.advance()) {
      Barrier& full = shared.ring.acquire(at);
      if (thread() == 0) copy_tiles(work, step, full);
      if constexpr (C::routed) gather(sources, step);
      if constexpr (Format::block_scales)
        Format::template copy_scales<C>(params, shared.scales[at.stage], work, scaled, step);
      if constexpr (C::threads_copy) full.arrive_after_copies();
      __syncwarp();
    }
  }

  INLINE void copy_tiles(const WorkTile& work, int step, Barrier& full) const {
    full.arrive_expecting(C::stage_bytes - C::routed * sizeof(XTile));
    if constexpr (!C::routed)
#pragma unroll
      for (int slab = 0; slab < XTile::slabs; ++slab)
        params.x_map.load(shared.x[at.stage].box_address(0, slab), full, evict_normal(),
                          step * C::tile_k + slab * XTile::slab_columns, work.first_row, 0, 0);

    const auto w = [&](int part) { return shared.w[at.stage].box_address(part * part_rows, 0); };
    if constexpr (C::paired) {
      const int part = blockIdx.x % 2;
      params.w_map.load_to_pair(w(part), full, 128 * step, w_row_of<C>(params, work, part),
                                work.expert, 0);
    } else {
      const u64 policy = C::tokens_on_n ? evict_first() : evict_normal();
#pragma unroll
      for (int part = 0; part < C::parts; ++part) {
        const int row = w_row_of<C>(params, work, part);
        params.w_map.load(w(part), full, policy, 128 * step, row, work.expert, 0);
        if constexpr (Format::row_scale_bytes > 0)
          params.w_scale_map.load(shared_address(&shared.row_scales[at.stage][part * part_rows]),
                                  full, evict_normal(), Format::row_scale_bytes * step, row,
                                  work.expert, 0);
      }
    }
  }

  INLINE void gather(Sources& sources, int step) const {
#pragma unroll
    for (int slab = 0; slab < XTile::slabs; ++slab) {
      const int in_tile = slab * 128 + thread() % 8 * 16;
      const bool in_row = step * XTile::row_bytes + in_tile < params.k * sizeof(typename C::Input);
      const u32 first = shared.x[at.stage].address(thread() / 8, in_tile);  // all swizzle alike
      const u32 exist = in_row ? sources.exist : 0;
#pragma unroll
      for (int i = 0; i < own_rows; ++i)
        copy_async(first + i * rows_at_once * 128, sources.next[i] + slab * 128, exist >> i & 1);
    }
#pragma unroll
    for (const u8*& next : sources.next) next += XTile::row_bytes;
  }

  const Params& params;
  Shared<C>& shared;
  typename Shared<C>::Cursor at;
};

}  // namespace jc::gemm
