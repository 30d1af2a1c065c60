#include "runtime/routing.h"

#include <cmath>

#include "runtime/support.h"

namespace forecheck {

void choose_experts(const float* logits, const std::vector<float>& scales, int top_k, bool renormalise, float* out) {
  const int experts = int(scales.size());
  float *const chosen = out, *const weights = out + top_k;
  // The weights carry a NaN on to the logits, where it is reported.
  double total = 0;
  for (int expert = 0; expert < experts; expert++) {
    total += logits[expert] * 0;
    int rank = std::min(expert, top_k);
    for (; rank > 0 && logits[expert] > weights[rank - 1]; rank--)
      if (rank < top_k) chosen[rank] = chosen[rank - 1], weights[rank] = weights[rank - 1];
    if (rank < top_k) chosen[rank] = float(expert), weights[rank] = logits[expert];
  }
  const double best = weights[0];
  for (int i = 0; i < (renormalise ? top_k : experts); i++)
    total += std::exp((renormalise ? weights : logits)[i] - best);
  for (int rank = 0; rank < top_k; rank++)
    weights[rank] = float(std::exp(weights[rank] - best) / total * scales[int(chosen[rank])]);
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
