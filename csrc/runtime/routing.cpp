#include "runtime/routing.h"

#include <cmath>

#include "runtime/support.h"

namespace forecheck {

// Writes the indices of the `top_k` largest keys, and then those keys. Returns 0, or NaN if any key is not finite: the
// weights carry that on to the logits, where it is reported.
template <class Key>
static double select_largest(int experts, int top_k, const Key& key_of, float* out) {
  float *const chosen = out, *const keys = out + top_k;
  double zero_or_nan = 0;
  for (int expert = 0; expert < experts; expert++) {
    const float key = key_of(expert);
    zero_or_nan += key * 0;
    int rank = std::min(expert, top_k);
    for (; rank > 0 && key > keys[rank - 1]; rank--)
      if (rank < top_k) chosen[rank] = chosen[rank - 1], keys[rank] = keys[rank - 1];
    if (rank < top_k) chosen[rank] = float(expert), keys[rank] = key;
  }
  return zero_or_nan;
}

void choose_experts(const float* logits, const std::vector<float>& scales, int top_k, bool renormalise, float* out) {
  const int experts = int(scales.size());
  float *const chosen = out, *const weights = out + top_k;
  double total = select_largest(experts, top_k, [&](int expert) { return logits[expert]; }, out);
  const double best = weights[0];
  for (int i = 0; i < (renormalise ? top_k : experts); i++)
    total += std::exp((renormalise ? weights : logits)[i] - best);
  for (int rank = 0; rank < top_k; rank++)
    weights[rank] = float(std::exp(weights[rank] - best) / total * scales[int(chosen[rank])]);
}

void choose_biased_experts(const float* scores, const std::vector<float>& biases, int top_k, bool renormalise,
                           float scale, float* out) {
  constexpr double kEpsilon = 1e-6;  // as in LFM2, so that scores of zero give weights of zero
  float *const chosen = out, *const weights = out + top_k;
  const auto biased = [&](int expert) { return scores[expert] + biases[expert]; };
  double total = select_largest(int(biases.size()), top_k, biased, out) + (renormalise ? kEpsilon : 1);
  for (int rank = 0; renormalise && rank < top_k; rank++) total += scores[int(chosen[rank])];
  for (int rank = 0; rank < top_k; rank++) weights[rank] = float(scores[int(chosen[rank])] / total * scale);
}

ExpertGroups::ExpertGroups(const Pass& pass, const Routing& routing) {
  const int rows = pass.count(routing.choices);
  require(int64_t(rows) * routing.top_k <= kMaxSize, "a batch makes at most 2^24 choices of experts");
  std::vector<int> counts(routing.experts), group_of(routing.experts);
  for (int row = 0; row < rows; row++)
    for (int rank = 0; rank < routing.top_k; rank++) counts[routing.expert(pass, row, rank)]++;
  for (int expert = 0, first = 0; expert < routing.experts; first += counts[expert++]) {
    group_of[expert] = int(groups.size());
    if (counts[expert]) groups.push_back({expert, first, 0});
  }
  members.resize(rows * routing.top_k);
  for (int row = 0; row < rows; row++)
    for (int rank = 0; rank < routing.top_k; rank++) {
      const int group = group_of[routing.expert(pass, row, rank)];
      members[groups[group].first + groups[group].size++] = {row, rank, group};
    }
}

}  // namespace forecheck
