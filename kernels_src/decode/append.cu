// The first half of a generation step. It adds the bias to a packed QKV row and rotates Q and K.
// Q goes to `params.q`, and K and V into the cache.
//
// The grid's x is a request and one of its new tokens. Along y, a thread has two neighbouring
// channels of a few heads. It waits for memory far longer than it computes, so its options are
// plain branches.
#include "../common/kv_cache.cuh"
#include "params.cuh"

namespace jc::decode {

constexpr int append_threads = 512;
constexpr int heads_per_thread = 4;

struct PackedQkv {
  const u16 *rows, *bias;
  i64 stride;
  int heads, kv_heads, head_dim;
};

// Two channels of a head with their bias, and each one's partner in the rotation.
struct Channels {
  float2 own, partners;

  template <class T>
  static INLINE Channels load(const u16* head, int channel, const Rope& rope) {
    const u32 own = *reinterpret_cast<const u32*>(head + channel);
    if (channel >= rope.channels) return {unpack<T>(own), {}};
    const u32 partners = head[rope.partner(channel)] | u32(head[rope.partner(channel + 1)]) << 16;
    return {unpack<T>(own), unpack<T>(partners)};
  }

  INLINE void add(Channels other) {
    own = {own.x + other.own.x, own.y + other.own.y};
    partners = {partners.x + other.partners.x, partners.y + other.partners.y};
  }

  // `angles` has the cosine and the sine of each pair.
  INLINE float2 rotated(int channel, const Rope& rope, const float2* angles) const {
    if (channel >= rope.channels) return own;
    const auto one = [&](int c, float x, float y) {
      const float2 angle = angles[rope.pair_of(c)];
      return x * angle.x + (rope.leads(c) ? -y : y) * angle.y;
    };
    return {one(channel, own.x, partners.x), one(channel + 1, own.y, partners.y)};
  }
};

template <class T>
INLINE void store_pair(void* row, int channel, float2 values) {
  static_cast<Pair<T>*>(row)[channel / 2] = pack<T>(values.x, values.y);
}

template <class Activation, class Cached>
__global__ void __launch_bounds__(append_threads)
append(const __grid_constant__ KvCache cache, const __grid_constant__ RotaryParams params,
       const __grid_constant__ PackedQkv qkv) {
  __shared__ Rope::Frequency frequencies[Rope::most_pairs];
  __shared__ float2 angles[Rope::most_pairs];
  const Rope& rope = params.rope;
  const int pair = threadIdx.x, draft = blockIdx.x % params.max_q;
  const u32 index = blockIdx.y * append_threads + threadIdx.x;
  const int channel = index % (qkv.head_dim / 2) * 2;
  const int first_head = index / (qkv.head_dim / 2) * heads_per_thread;
  const int first_v = qkv.heads + qkv.kv_heads, all_heads = first_v + qkv.kv_heads;

  // Parameters are slow to read lane by lane, so that is done while the previous kernel runs.
  if (pair < rope.channels / 2) frequencies[pair] = rope.frequencies[pair];
  wait_for_previous_kernel();
  let_next_kernel_start();  // `attention` relies on this coming after the wait

  const Request request = Request::at(params, blockIdx.x / params.max_q, true);
  const int row = request.first_in_q(params) + draft, token = request.first_new() + draft;
  if (draft >= request.q_len || row >= params.tokens) return;

  Channels heads[heads_per_thread];
#pragma unroll
  for (int h = 0; h < heads_per_thread; ++h) {
    const int start = min(first_head + h, all_heads - 1) * qkv.head_dim;
    heads[h] = Channels::load<Activation>(qkv.rows + row * qkv.stride + start, channel, rope);
    if (qkv.bias) heads[h].add(Channels::load<Activation>(qkv.bias + start, channel, rope));
  }
  const bool has_slot = token >= 0 && params.seq_lens[request.index] <= params.max_length;
  const auto place = has_slot ? cache.locate(request.index, params.cyclic.slot_of(token))
                              : KvCache::Place{-1, -1};
  const float k_scale = params.k_scale.get(), v_scale = params.v_scale.get();

  if (pair < rope.channels / 2) {
    const double turns = request.rotary_position(params, token) *
                         rope.turns(frequencies[pair], pair, request.rotary_length(params));
    float sin, cos;
    sincospif(2 * float(turns - rint(turns)), &sin, &cos);
    angles[pair] = {rope.magnitude * cos, rope.magnitude * sin};
  }
  __syncthreads();

#pragma unroll
  for (int h = 0; h < heads_per_thread; ++h) {
    const int head = first_head + h;
    const bool rotates = head < (params.position_shift ? qkv.heads : first_v);
    const float2 x = rotates ? heads[h].rotated(channel, rope, angles) : heads[h].own;
    const auto quantise = [&](u8* slot, float scale) {
      if (slot) store_pair<Cached>(slot, channel, {x.x / scale, x.y / scale});
    };
    if (head < qkv.heads)
      store_pair<Activation>(params.q_row(row, head), channel, x);
    else if (head < first_v)
      quantise(cache.k.row(place.k_page, head - qkv.heads, place.token), k_scale);
    else if (head < all_heads)
      quantise(cache.v.row(place.v_page, head - first_v, place.token), v_scale);
  }
}

}  // namespace jc::decode
