#pragma once

#include <optional>
#include <vector>

#include "runtime/pass.h"

namespace forecheck {

// The experts that each row has chosen.
struct Routing {
  int experts, top_k;
  Value choices;  // [rows, 2 * top_k]: the experts' indices, the best first, and then their weights

  int expert(const Pass& pass, int row, int rank) const { return int(pass.at(choices, row)[rank]); }
  float weight(const Pass& pass, int row, int rank) const { return pass.at(choices, row)[top_k + rank]; }
};

// Writes one row of `Routing::choices`. Ties go to the lower index. `scales` has an entry for each expert.
void choose_experts(const float* logits, const std::vector<float>& scales, int top_k, bool renormalise, float* out);
// The same for `Graph::route_by_keys`.
void choose_experts_by_keys(const float* keys, const float* scores, int experts, int top_k,
                            std::optional<float> epsilon, float scale, float* out);
// Writes one row of `Graph::mask_groups`.
void keep_best_groups(const float* keys, int experts, int groups, int top_groups, float* out);

// A pass's rows grouped by expert, so that each expert's weights are read once.
struct ExpertGroups {
  struct Group {
    int expert, first, size;  // `first` and `size` give a range of `members`
  };

  struct Member {
    int row, rank, group;
  };

  ExpertGroups(const Pass& pass, const Routing& routing);

  std::vector<Group> groups;  // one for each expert that any row has chosen
  std::vector<Member> members;
};

}  // namespace forecheck
