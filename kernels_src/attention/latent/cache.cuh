// The latent cache, and the three forms that a token has in it.
#pragma once

#include "../../common/numeric.cuh"
#include "../kv_cache.cuh"

namespace jc::latent {

// K is all of a token's channels, and V the latent ones, which come first.
constexpr int latent_channels = 512, rotated_channels = 64;
constexpr int key_channels = latent_channels + rotated_channels;

// DeepSeek's token, in a cache of bytes. The other forms are plain rows of 16 or 8 bits a channel.
struct ScaledToken {
  static constexpr int group_channels = 128;

  u8 latent[latent_channels];  // e4m3
  float scales[latent_channels / group_channels];
  u16 rotated[rotated_channels];
};
static_assert(sizeof(ScaledToken) == 656);

template <class Cached>
constexpr bool has_group_scales = same_type<Cached, u8>;

struct Cache {
  KvCache::Half pages;
  int page_shift;  // log2 of the tokens in a page
  Scale scale;     // a value is what is stored, times this

  INLINE int place_in_page(int position) const { return position & pages.page_tokens - 1; }

  // Null outside the cache.
  INLINE u8* token(int page, int place) const { return pages.row(page, 0, place); }
};

}  // namespace jc::latent
