#pragma once

#include <vector>

#include "runtime/operation.h"

namespace forecheck {

// An operation with its epilogue, or maps alone.
struct Task {
  const Operation* head = nullptr;
  Maps maps;
};

// Tasks that do not depend on one another, and so need only one barrier. An operation that runs its own loops has a
// step to itself.
struct Step {
  std::vector<Task> tasks;

  std::vector<const Operation*> operations() const;
  void run(const Pass& pass) const;
};

// Gives each operation the earliest step that its inputs allow. An operation's buffer has its number.
std::vector<Step> schedule(const std::vector<Operation>& operations, size_t first, size_t end);

}  // namespace forecheck
