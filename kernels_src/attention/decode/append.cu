// The first half of a generation step. It adds the bias to a packed QKV row and rotates Q and K.
// Q goes to `params.q`, and K and V into the cache.
//
// The grid's x is a request and one of its new tokens, and its y a few whole heads. A thread has
// pieces of 8 channels, and finds their partners in shared memory. The kernel is bound by memory
// latency, so its options are branches at run time.
#include "../kv_cache.cuh"
#include "params.cuh"

namespace jc::decode {

constexpr int append_threads = 256;
constexpr int pieces_per_thread = 5;  // at most
constexpr int append_channels = append_threads * pieces_per_thread * 8;

struct PackedQkv {
  const u16 *rows, *bias;
  i64 stride;
  int heads, kv_heads, head_dim, heads_per_block;
};

// How one channel rotates: it becomes itself times `cos`, plus its partner times `sin`.
struct Rotation {
  float cos, sin;
};

// Two blocks of 56 registers fit on an SM beside one of `attention`, which can then start early.
template <class Activation, class Cached>
__global__ void __maxnreg__(has_tma ? 56 : 80)
append(const __grid_constant__ KvCache cache, const __grid_constant__ RotaryParams params,
       const __grid_constant__ PackedQkv qkv) {
  __shared__ Rope::Frequency frequencies[Rope::max_pairs];
  // These two are indexed by channel % 8 first, which avoids bank conflicts.
  __shared__ Rotation rotations[8][Rope::max_pairs / 4];
  __shared__ float biased[8][append_channels / 8];
  const Rope& rope = params.rope;
  const int pair = threadIdx.x, draft = blockIdx.x % params.max_q;
  const int first_v = qkv.heads + qkv.kv_heads, head_pieces = qkv.head_dim / 8;
  const int first_head = blockIdx.y * qkv.heads_per_block;
  const int pieces = head_pieces * min(qkv.heads_per_block, first_v + qkv.kv_heads - first_head);
  const auto for_each_piece = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < pieces_per_thread; ++i)
      if (const u32 piece = i * append_threads + threadIdx.x; piece < pieces) visit(i, piece);
  };

  // Parameters are slow to read lane by lane, so that is done while the previous kernel runs.
  if (pair < rope.channels / 2) frequencies[pair] = rope.frequencies[pair];
  wait_for_previous_kernel();
  let_next_kernel_start();  // `attention` relies on this coming after the wait

  const Request request = Request::at(params, blockIdx.x / params.max_q, true);
  const int row = request.first_in_q(params) + draft, token = request.first_new() + draft;
  if (draft >= request.q_len || row >= params.tokens) return;

  uint4 loaded[pieces_per_thread], biases[pieces_per_thread] = {};
  for_each_piece([&](int i, u32 piece) {
    const int start = first_head * qkv.head_dim + 8 * piece;
    loaded[i] = *reinterpret_cast<const uint4*>(qkv.rows + row * qkv.stride + start);
    if (qkv.bias) biases[i] = *reinterpret_cast<const uint4*>(qkv.bias + start);
  });
  const bool has_slot = token >= 0 && params.seq_lens[request.index] <= params.max_length;
  const auto place = has_slot ? cache.locate(request.index, params.cyclic.slot_of(token))
                              : KvCache::Place{-1, -1};
  for_each_piece([&](int i, u32 piece) {
    const Eight x = unpack_eight<Activation>(loaded[i]), bias = unpack_eight<Activation>(biases[i]);
#pragma unroll
    for (int c = 0; c < 8; ++c) biased[c][piece] = x.at[c] + bias.at[c];
  });

  const float k_scale = params.k_scale.get(), v_scale = params.v_scale.get();
  if (pair < rope.channels / 2) {
    const double angle = request.rotary_position(params, token) *
                         rope.turns(frequencies[pair], pair, request.rotary_length(params));
    float sin, cos;
    sincospif(2 * float(angle - rint(angle)), &sin, &cos);
    const int x = rope.interleaved ? 2 * pair : pair, y = rope.partner(x);
    rotations[x % 8][x / 8] = {rope.magnitude * cos, -rope.magnitude * sin};
    rotations[y % 8][y / 8] = {rope.magnitude * cos, rope.magnitude * sin};
  }
  __syncthreads();

  // From here a thread has the same channels of every head that it takes.
  const int heads_at_once = append_threads / head_pieces;
  const u32 in_head = threadIdx.x % head_pieces, first = 8 * in_head;
  if (threadIdx.x >= heads_at_once * head_pieces) return;
  Rotation own_rotations[8];
  int partners[8];
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    const bool rotates = first + c < rope.channels;
    const u32 partner = rotates ? rope.partner(first + c) : first + c;
    own_rotations[c] = rotates ? rotations[c][in_head] : Rotation{1, 0};
    partners[c] = partner % 8 * (append_channels / 8) + partner / 8 - in_head;
  }

  int head = first_head + threadIdx.x / head_pieces;
#pragma unroll 1
  for (u32 piece = threadIdx.x; piece < pieces;
       piece += heads_at_once * head_pieces, head += heads_at_once) {
    Eight x;
#pragma unroll
    for (int c = 0; c < 8; ++c) x.at[c] = biased[c][piece];
    if (head < (params.position_shift ? qkv.heads : first_v))
#pragma unroll
      for (int c = 0; c < 8; ++c)
        x.at[c] = x.at[c] * own_rotations[c].cos +
                  (&biased[0][piece])[partners[c]] * own_rotations[c].sin;
    if (head < qkv.heads) {
      store_eight(reinterpret_cast<Activation*>(params.q_row(row, head) + first), x);
      continue;
    }

    const bool is_k = head < first_v;
    u8* slot = is_k ? cache.k.row(place.k_page, head - qkv.heads, place.token)
                    : cache.v.row(place.v_page, head - first_v, place.token);
    x = x.over(is_k ? k_scale : v_scale);
    if (slot) store_eight(reinterpret_cast<Cached*>(slot + first * sizeof(Cached)), x);
  }
}

}  // namespace jc::decode
