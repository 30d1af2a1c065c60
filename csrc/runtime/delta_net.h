#pragma once

#include "runtime/pass.h"

namespace forecheck {

// One layer's gated delta rule. A row's state is recomputed from its sequence's cached state, by the very steps that
// later advance that state. So a draft token needs no state of its own, and a rejection leaves nothing to undo.
struct DeltaNet {
  const Kernels& kernels;
  Value queries, keys, values, decays, betas;
  int key_dim;
  bool is_tiled;         // whether value head h reads key head h % key_heads, rather than h / group size
  int first_recurrence;  // an index into `CacheLayout::recurrences`

  int heads() const { return decays.width; }
  int value_dim() const { return values.width / heads(); }
  int padded_dim() const { return round_up(value_dim(), kSegmentColumns); }
  // A slot's inputs to one head are its value, padded, and then its key, decay and strength.
  size_t input_floats() const { return padded_dim() + key_dim + 2; }
  size_t state_floats() const { return size_t(key_dim) * padded_dim(); }
  DeltaStep step(const float* inputs) const;
  void advance(const float* inputs, int count, float* state) const;
  void operator()(const Pass& pass, const Value& out) const;
};

}  // namespace forecheck
