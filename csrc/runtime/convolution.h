#pragma once

#include <vector>

#include "runtime/pass.h"

namespace forecheck {

// One layer's causal depthwise convolution. Its state is the inputs just before `Sequence::min_restorable_length`.
struct Convolution {
  const Kernels& kernels;
  Value x;
  int taps;
  std::vector<float> weights;  // [taps, padded width], starting with the oldest input's tap
  int recurrence;              // an index into `CacheLayout::recurrences`

  int padded_width() const { return round_up(x.width, kRowPadding); }
  void advance(const float* inputs, int count, float* state) const;
  void operator()(const Pass& pass, const Value& out) const;
};

}  // namespace forecheck
