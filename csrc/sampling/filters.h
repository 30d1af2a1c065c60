// Narrows one row of scores to the tokens that may be picked, in a few scans of the vocabulary.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/kernels.h"

namespace forecheck {

// The filters apply in the order of these fields. Without top_k, top_p is a share of the whole row's probability.
struct Filters {
  double temperature;
  double max_gap;  // how far below the best a tempered score may be
  int64_t top_k;   // 0 for no limit
  double top_p, min_p;
  // With a noise key, a token passes only if its score plus Gumbel noise is within `margin` of the best such sum.
  std::optional<uint64_t> key;
  double margin;
};

struct Candidates {
  std::vector<int64_t> ids;    // ascending
  std::vector<double> scores;  // divided by the temperature, and 0 for the row's best
};

// The best score must be finite, and none may be NaN.
Candidates filter(const Kernels& kernels, const float* scores, size_t size, const Filters& filters);

}  // namespace forecheck
