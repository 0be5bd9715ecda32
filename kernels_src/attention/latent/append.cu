// Writes new tokens into a latent cache, each at its slot, and quantises them on the way.
//
// A block has a token, and each of its first 72 threads has 8 channels.
#include <cuda_fp8.h>

#include "cache.cuh"

namespace jc::latent {

constexpr int append_threads = 3 * warp_size;

struct AppendParams {
  Cache cache;
  const u16 *latent, *rotated;
  i64 latent_stride, rotated_stride;
  const void* slots;
  int slots_are_64bit;
};

// The 16 lanes of a group of channels call this together.
INLINE void store_scaled(ScaledToken& token, int channel, Eight values) {
  constexpr int group = ScaledToken::group_channels;
  constexpr float smallest_normal = 0x1p-126f;
  const float largest = max_of_lanes<1, group / 8>(values.largest_magnitude());
  const float scale = fmaxf(largest / 448, smallest_normal);
  if (channel % group == 0) token.scales[channel / group] = scale;
  store_eight(reinterpret_cast<e4m3*>(token.latent) + channel, values.over(scale));
}

template <class Activation, class Cached>
__global__ void __launch_bounds__(append_threads)
append(const __grid_constant__ AppendParams params) {
  const int channel = 8 * threadIdx.x, rotated_channel = channel - latent_channels;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (channel >= key_channels) return;

  const i64 slot = params.slots_are_64bit ? static_cast<const i64*>(params.slots)[blockIdx.x]
                                          : static_cast<const int*>(params.slots)[blockIdx.x];
  const u16* source = rotated_channel < 0
                          ? params.latent + blockIdx.x * params.latent_stride + channel
                          : params.rotated + blockIdx.x * params.rotated_stride + rotated_channel;
  const Cache& cache = params.cache;
  const Eight values =
      unpack_eight<Activation>(*reinterpret_cast<const uint4*>(source)).over(cache.scale.get());

  const i64 page = slot >> cache.page_shift;
  if (page < 0 || page >= cache.pages.pages) return;
  u8* token = cache.token(page, cache.place_in_page(slot));
  if constexpr (has_group_scales<Cached>) {
    auto& parts = *reinterpret_cast<ScaledToken*>(token);
    if (rotated_channel < 0) store_scaled(parts, channel, values);
    else store_eight(reinterpret_cast<Activation*>(parts.rotated) + rotated_channel, values);
  } else {
    store_eight(reinterpret_cast<Cached*>(token) + channel, values);
  }
}

}  // namespace jc::latent
