#pragma once

#include "runtime/pass.h"

namespace forecheck {

// One layer's attention: caches a batch's keys and values, and shares its queries among threads.
struct Attention {
  const Kernels& kernels;
  Value queries, keys, values;
  int head_dim;
  float scale;
  int window;      // how many positions a row sees, its own included
  int first_head;  // in the page layout

  void operator()(const Pass& pass, const Value& out) const;
};

}  // namespace forecheck
