#pragma once

#include <memory>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace forecheck {

// Where each key-value head lies in a page.
struct PageLayout {
  struct Head {
    size_t offset;
    int dim, padded_dim;
  };
  std::vector<Head> heads;
  size_t halves = 0;

  void add_head(int dim);
};

// The cached tokens of one text. Slots fill in order, and each names an earlier slot as its
// parent. The leading slots that form a chain are the trunk; any others are branches of a tree.
// Sequences share the pages of a common prefix, and copy one only to write to it.
class Sequence {
 public:
  static constexpr int kNoParent = -1;

  explicit Sequence(const PageLayout& layout) : layout_(layout) {}
  // Begins with the first `length` slots of the trunk of `source`.
  Sequence(const Sequence& source, int length);

  int length() const { return int(parents_.size()); }
  // Returns the new slot.
  int append(int parent);
  // Keeps the first `length` slots, and then those of `branch`, which move up to follow them.
  void keep(int length, const std::vector<int>& branch, ThreadPool& pool);
  // The history of `slot`, itself included: the returned count of trunk slots, and then `branch`.
  int history(int slot, std::vector<int>& branch) const;

  CachedHead head(int index) const;
  // A page that n sequences share counts as 1/n.
  double pages() const;

 private:
  void make_writable(int slot);

  const PageLayout& layout_;
  std::vector<int> parents_;
  int trunk_ = 0;
  std::vector<std::shared_ptr<Memory>> pages_;
  std::vector<Half*> page_starts_;
};

}  // namespace forecheck
