// A variant's features are a list such as With<Window, Sinks>.
#pragma once

#include "base.cuh"

struct Alibi;
struct Beams;
struct BlockScales;
struct CustomMask;
struct Cyclic;
struct Drafts;
struct PositionShift;
struct Sinks;
struct SoftCap;
struct Stats;
struct Window;

template <class... Features>
struct With {
  template <class Feature>
  static constexpr bool has = (jc::same_type<Feature, Features> || ...);
};
