// A variant's features are a list such as With<Window, Sinks>.
#pragma once

#include "base.cuh"

struct Alibi;
struct Beams;
struct BlockScales;
struct CustomMask;
struct Cyclic;
struct Drafts;
struct Gated;
struct Nvfp4;
struct Paired;
struct PositionShift;
struct Routed;
struct Sinks;
struct SoftCap;
struct Stats;
struct TokensOnN;
struct Window;

template <class... Features>
struct With {
  template <class Feature>
  static constexpr bool has = (jc::same_type<Feature, Features> || ...);
};
