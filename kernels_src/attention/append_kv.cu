// Writes new tokens' K and V into a paged cache, each at its slot, and quantises them on the way.
//
// The grid's x covers the tokens' pieces of 8 channels, one for each thread, and its y is K or V.
#include "../common/numeric.cuh"
#include "kv_cache.cuh"

namespace jc::append_kv {

constexpr int threads = 256;

// K or V.
struct Half {
  const u16* source;
  i64 token_stride, head_stride;
  KvCache::Half cache;
  Scale scale;
  int scale_stride;  // 1 where each head has its own
  Divisor pieces;    // of a head
};

struct Params {
  Half k, v;
  const void* slots;
  int slots_are_64bit;
  int tokens, page_shift;
  Divisor heads;
};

template <class Activation, class Cached>
__global__ void __launch_bounds__(threads) append(const __grid_constant__ Params params) {
  const Half& half = blockIdx.y ? params.v : params.k;
  const u32 piece = blockIdx.x * threads + threadIdx.x, row = half.pieces.quotient(piece);
  const u32 token = params.heads.quotient(row), head = row - token * params.heads.value;
  const u32 channel = 8 * (piece - row * half.pieces.value);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= params.tokens) return;

  const i64 slot = params.slots_are_64bit ? static_cast<const i64*>(params.slots)[token]
                                          : static_cast<const int*>(params.slots)[token];
  const u16* source = half.source + token * half.token_stride + head * half.head_stride + channel;
  const Eight values = unpack_eight<Activation>(*reinterpret_cast<const uint4*>(source));
  const float scale = half.scale.at(head * half.scale_stride);

  const i64 page = slot >> params.page_shift;
  if (page < 0 || page >= half.cache.pages) return;
  u8* destination = half.cache.row(page, head, slot & half.cache.page_tokens - 1);
  store_eight(reinterpret_cast<Cached*>(destination) + channel, values.over(scale));
}

}  // namespace jc::append_kv
