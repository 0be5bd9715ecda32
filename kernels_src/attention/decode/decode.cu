// Decode attention: the new tokens of each request, over a KV cache of any layout.
//
// A block is consumer warps and producer warps, joined by a ring of K and V tiles.
// docs/decode-design.md derives the design.
#include "attend.cuh"
#include "load.cuh"
#include "merge.cuh"

namespace jc::decode {

template <class C>
INLINE void consume(const typename C::Arguments& params, Column<C> column, Schedule<C>& schedule,
                    Shared<C>& shared, int warp) {
  const int first_row = warp / (C::kv_warps * C::channel_warps) * 8 * C::row_tiles;
  const int kv_warp = warp % C::kv_warps, first_slot = kv_warp * C::warp_tokens;
  const float scale = params.scale.get() * params.k_scale.get();
  const float out_scale = params.v_scale.get() * params.out_scale.get();

  for (typename Shared<C>::Cursor cursor; !schedule.done();) {
    const Segment<C> segment = schedule.next();
    const Rows<C> rows(params, column, segment.request);
    if constexpr (C::position_shift) prepare_rope_channels(params, segment.request, shared);
    WarpAttention<C> attention(params, segment.request, rows, first_row, scale, shared.channels);
    segment.for_each_range([&](SlotRange<C> range) {
#pragma unroll 1
      for (int tile = range.first_tile(); tile < range.end; tile += C::tile_tokens) {
        const auto& [k, v] = shared.stages[cursor.stage];
        shared.pipeline.wait(cursor);
        attention.attend(k, v, first_slot, range.from(tile + first_slot));
        shared.pipeline.release(cursor, !C::tma);
        cursor.advance();
      }
    });
    attention.store(&shared.partials[kv_warp][first_row]);
    ConsumerBarrier<C>::sync();
    finish_segment(params, rows, segment, out_scale, shared);
  }
}

template <class C>
INLINE void produce(const KvCache& cache, const Params& params, Column<C> column,
                    Schedule<C>& schedule, Shared<C>& shared) {
  for (Producer<C> producer(cache, params, column.kv_head, shared); !schedule.done();) {
    const Segment<C> segment = schedule.next();
    segment.for_each_range([&](SlotRange<C> range) { producer.load(segment.request, range); });
  }
  if constexpr (!C::tma) wait_for_copies();
}

template <class C>
__global__ void __launch_bounds__(C::threads, 1)
attention(const __grid_constant__ KvCache cache,
          const __grid_constant__ typename C::Arguments params) {
  static_assert(sizeof(Shared<C>) <= block_shared_bytes, "the tiles do not fit in shared memory");
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(shared_bytes);
  const int warp = warp_id();
  const Column<C> column(params);

  constexpr int lanes = C::tma ? 1 : warp_size;  // of a warp, that arrive at the ring's barriers
  if (threadIdx.x == 0) shared.pipeline.init(C::producer_warps * lanes, C::consumer_warps * lanes);
  if constexpr (C::tma)
    if (threadIdx.x == C::consumer_threads) {
      cache.k_map.prefetch();
      cache.v_map.prefetch();
    }
  __syncthreads();

  // `append` lets this kernel start only when all before it is done, and itself writes only Q and
  // the new tokens. So the rest is read at once, after a fence that empties this SM's L1 cache.
  if (params.after_append) __threadfence(); else wait_for_previous_kernel();
  let_next_kernel_start();

  Schedule<C> schedule(params, column);
  if (warp >= C::consumer_warps) return produce(cache, params, column, schedule, shared);
  if (params.after_append) wait_for_previous_kernel();
  consume(params, column, schedule, shared, warp);
}

}  // namespace jc::decode
