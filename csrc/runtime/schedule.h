#pragma once

#include <vector>

#include "runtime/operation.h"

namespace forecheck {

// An operation with its epilogue, or row ops alone if `producer` is null.
struct Task {
  const Operation* producer = nullptr;
  FusedOps row_ops;
};

// Tasks that do not depend on one another, and so need only one barrier. An operation that runs its own loops has a
// step to itself.
struct Step {
  std::vector<Task> tasks;

  std::vector<const Operation*> operations() const;
  void run(const Pass& pass) const;
};

// Gives each operation the earliest step that its inputs allow. Operation i must write buffer i.
std::vector<Step> schedule(const std::vector<Operation>& operations, size_t first, size_t end);

}  // namespace forecheck
