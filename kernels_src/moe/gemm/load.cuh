// The producer warps. One thread drives TMA, all gather routed rows, and some copy block scales.
#pragma once

#include "handoff.cuh"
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
    if (!awaits_rows<C>(params)) wait_for_previous_kernel();
    if (params.bands) warm_lists();
    Schedule<C> schedule(params);
    RowWaiter rows;
    bool is_first = true;
    for (typename Shared<C>::WorkCursor work_at;; work_at.advance(), is_first = false) {
      if (leads()) {
        const WorkTile next = schedule.current();
        if (awaits_rows<C>(params) && next.expert >= 0) {
          if (is_first) load_weights_early(next);
          rows.wait(params, next.row_tile);
        }
        publish(next, work_at);
      }
      const WorkTile work = shared.take_work(work_at);
      if (work.expert < 0) break;
      load(work, schedule);
      let_next_kernel_start();  // no sooner, or its weights would compete with this one's first
    }
    // The next kernel takes this one's end to mean the previous one's too.
    if (awaits_rows<C>(params)) wait_for_previous_kernel();
    // The other block of a pair arrives at this one's barriers, so this one must not exit first.
    if constexpr (C::paired)
      for (int left = C::stages; left--;) shared.ring.acquire(at.next());
    if constexpr (C::threads_copy) wait_for_copies();
  }

 private:
  static INLINE int thread() { return producer_thread(); }
  static INLINE bool leads() { return thread() < warp_size; }

  INLINE void publish(const WorkTile& work, typename Shared<C>::WorkCursor work_at) const {
    if (thread() == 0) {
      Barrier& described = shared.work_ring.acquire(work_at);
      shared.work_tiles[work_at.stage] = work;
      described.arrive();
    }
    __syncwarp();
  }

  // A block's first tile takes three loads, each from an address that the last one gives. With
  // few tokens these bring all of them into L1 at once.
  INLINE void warm_lists() const {
    touch(&params.bands[min((C::routed ? 2 : 8) * thread(), params.max_row_tiles - 1)].expert);
    if constexpr (C::routed) touch(params.route_map + min(8 * thread(), params.rows - 1));
  }

  static INLINE void touch(const int* address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  }

  // While the rows are still being made, the first tile's weights fill the ring.
  INLINE void load_weights_early(const WorkTile& first) {
    early_stages = min(first.stop_step - first.first_step, C::stages);
    if (thread() == 0)
#pragma unroll 1
      for (int stage = 0; stage < early_stages; ++stage) {
        shared.ring.full[stage].expect(weight_bytes());
        copy_weights(first, step_in_turn(first, first.first_step + stage), stage);
      }
    __syncwarp();
  }

  INLINE void load(const WorkTile& work, Schedule<C>& schedule) {
    const int first_step = C::splits_k ? work.first_step : 0;
    const int stop_step = C::splits_k ? work.stop_step : ceil_div(params.k, C::tile_k);
    Sources sources;
    if constexpr (C::routed)
#pragma unroll
      for (int i = 0; i < own_rows; ++i) {
        const int row = source_row_of<C>(params, work, i * rows_at_once + thread() / 8);
        sources.next[i] = params.x + row * params.x_stride +
                          step_in_turn(work, first_step) * XTile::row_bytes + thread() % 8 * 16;
        sources.exist |= (row >= 0) << i;
      }
    ScaleCopier<C> scales(params, work, first_step);

#pragma unroll 1
    for (int turn = first_step; turn < stop_step; ++turn, at.advance()) {
      if (thread() == 0 && turn == max(stop_step - 2, first_step)) schedule.claim_next();
      const int step = step_in_turn(work, turn);
      Barrier& full = shared.ring.acquire(at);
      if (thread() == 0) copy_tiles(work, step, full);
      if constexpr (C::routed) gather(sources, step, step_in_turn(work, turn + 1));
      if (Format::block_scales && !leads()) scales.copy_next(shared.scales[at.stage]);
      if (C::routed || (Format::block_scales && !leads())) full.arrive_after_copies();
      __syncwarp();
    }
  }

  // Rows of 4-bit weights are short, and often end inside a line of L2 that starts the next row.
  // So their steps alternate between the two ends of K, the last one first. The two reads of any
  // line are then close in time, and it comes from memory once.
  static INLINE int step_in_turn(const WorkTile& work, int turn) {
    if constexpr (!(C::splits_k && Format::widens_weights)) return turn;
    const u32 taken = turn - work.first_step;
    return taken % 2 ? work.first_step + taken / 2 : work.stop_step - 1 - taken / 2;
  }

  INLINE int weight_bytes() const {
    return sizeof(typename C::WTile) + Format::w_scale_bytes(params);
  }

  INLINE void copy_tiles(const WorkTile& work, int step, Barrier& full) {
    const bool has_weights = C::tokens_on_n && !C::routed && early_stages > 0;
    full.arrive_expecting((has_weights ? 0 : weight_bytes()) + !C::routed * sizeof(XTile));
    if (has_weights) --early_stages; else copy_weights(work, step, at.stage);
    if constexpr (!C::routed)
#pragma unroll
      for (int slab = 0; slab < XTile::slabs; ++slab)
        params.x_map.load(shared.x[at.stage].box_address(0, slab), full, evict_normal(),
                          step * C::tile_k + slab * XTile::slab_columns, work.first_row, 0, 0);
  }

  INLINE void copy_weights(const WorkTile& work, int step, int stage) const {
    Barrier& full = shared.ring.full[stage];
    const auto w = [&](int part) { return shared.w[stage].box_address(part * part_rows, 0); };
    if constexpr (C::paired) {
      const int part = blockIdx.x % 2;
      params.w_map.load_to_pair(w(part), full, 128 * step, first_feature_of<C>(work, part),
                                half_of<C>(params, part), work.expert);
    } else {
      const u64 policy = C::splits_k && params.streams_w ? evict_first() : evict_normal();
#pragma unroll
      for (int part = 0; part < C::parts; ++part)
        params.w_map.load(w(part), full, policy, 128 * step, first_feature_of<C>(work, part),
                          half_of<C>(params, part), work.expert);
      if constexpr (Format::widens_weights)
        Format::template copy_w_scales<C>(params, shared.w_scales[stage], full, work, step);
    }
  }

  INLINE void gather(Sources& sources, int step, int next_step) const {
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
    for (const u8*& next : sources.next) next += (next_step - step) * XTile::row_bytes;
  }

  const Params& params;
  Shared<C>& shared;
  typename Shared<C>::Cursor at;
  int early_stages = 0;  // that already have their weights
};

}  // namespace jc::gemm
