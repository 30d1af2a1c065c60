// Narrows one row of scores to the tokens that may be picked, in a few scans of the vocabulary.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/kernels.h"

namespace forecheck {

// They apply in this order, except that without top_k, top_p is a share of the whole row.
struct Filters {
  double temperature;
  double max_gap;  // how far below the best a tempered score may be
  int64_t top_k;   // 0 for no limit
  double top_p, min_p;
  // With a key, only tokens whose score plus noise comes within `margin` of the best such sum.
  std::optional<uint64_t> key;
  double margin;
};

struct Candidates {
  std::vector<int64_t> ids;    // ascending
  std::vector<double> scores;  // tempered, and 0 for the row's best
};

// The best score must be finite, and none may be NaN.
Candidates filter(const Kernels& kernels, const float* scores, size_t size, const Filters& filters);

}  // namespace forecheck
