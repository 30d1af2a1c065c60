#pragma once

#include "runtime/pass.h"

namespace forecheck {

// One layer's gated delta rule or selective scan. A row's state is recomputed from its sequence's cached state, by the
// very steps that later advance that state. So a draft token needs no state of its own, and a rejection leaves nothing
// to undo.
struct LinearAttention {
  RecurrentKernel kernel;
  Value queries, keys, values, decays, betas;
  int key_dim;
  bool is_tiled;         // whether value head h reads key head h % key_heads, rather than h / group size
  int first_recurrence;  // an index into `CacheLayout::recurrences`

  int heads() const { return decays.width; }
  int value_dim() const { return values.width / heads(); }
  int padded_dim() const { return round_up(value_dim(), kSegmentColumns); }
  RecurrentBytes head_bytes() const { return linear_head_bytes(key_dim, value_dim()); }
  size_t input_floats() const { return head_bytes().first / kFloatBytes; }
  size_t state_floats() const { return head_bytes().second / kFloatBytes; }
  RecurrentStep step(const float* inputs) const;
  void advance(const float* inputs, int count, float* state) const;
  void operator()(const Pass& pass, const Value& out) const;
};

}  // namespace forecheck
