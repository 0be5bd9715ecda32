// Decode attention: one query token for each request, over a KV cache of any layout.
//
// A block is four consumer warps and a producer warp, joined by a ring of TMA-filled tiles.
// docs/decode.md derives the design.
#include "attend.cuh"
#include "load.cuh"
#include "merge.cuh"

namespace jc::decode {

template <class C>
INLINE void consume(const Params& params, Heads heads, Schedule<C>& schedule, Shared<C>& shared,
                    int warp) {
  const int first_head = warp / C::team_size * 8, member = warp % C::team_size;
  const int head = first_head + fragment_row(), first_row = member * C::warp_tokens;
  const float scale = params.scale.get() * params.k_scale.get(), v_scale = params.v_scale.get();

  for (typename Shared<C>::Cursor cursor; !schedule.done();) {
    const Segment segment = schedule.next();
    const u16* query = params.q_row(segment.request, heads.first + head);
    WarpAttention<C> attention(head < heads.count ? query : nullptr, scale);
#pragma unroll 1
    for (int tile = segment.begin; tile < segment.end; tile += C::tile_tokens, cursor.advance()) {
      const auto& [k, v] = shared.stages[cursor.stage];
      shared.pipeline.wait(cursor);
      attention.attend(k, v, first_row, segment.end - tile - first_row);
      shared.pipeline.release(cursor);
    }
    attention.store(&shared.partials[member][first_head]);
    ConsumerBarrier<C>::sync();
    finish_segment(params, heads, segment, v_scale, shared);
  }
}

template <class C>
__global__ void __launch_bounds__(C::threads, 1)
attention(const __grid_constant__ KvCache cache, const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(shared_bytes);
  const int warp = warp_id();
  const Heads heads(params, C::heads);

  if (threadIdx.x == 0) shared.pipeline.init(C::consumer_warps);
  if (threadIdx.x == C::consumer_threads) cache.k.prefetch(), cache.v.prefetch();
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  Schedule<C> schedule(params, cache.capacity);
  if (warp < C::consumer_warps)
    consume(params, heads, schedule, shared, warp);
  else
    for (typename Shared<C>::Cursor cursor; !schedule.done();)
      load_segment(cache, heads.kv, schedule.next(), shared, cursor);
}

}  // namespace jc::decode
