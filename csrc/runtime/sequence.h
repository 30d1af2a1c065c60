#pragma once

#include <memory>
#include <vector>

#include "runtime/cache_layout.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace forecheck {

// The cached tokens of one text. Slots fill in order, and each names an earlier slot as its
// parent. The leading slots that form a chain are the trunk; any others are branches of a tree.
// Sequences share the pages and the state of a common prefix, and copy one only to write to it.
class Sequence {
 public:
  static constexpr int kNoParent = -1;

  // Some memory that a sequence holds. While anyone else holds it too, the sequence does not write to it.
  struct Block {
    int page;         // its number, or -1 for the state
    bool is_lasting;  // whether every later row reads it
    std::shared_ptr<Memory> memory;
    size_t bytes;
  };

  explicit Sequence(const CacheLayout& layout);
  // A chain whose blocks are all zeros.
  Sequence(const CacheLayout& layout, int length, int floor);
  // Begins with the first `length` slots of the trunk of `source`.
  Sequence(const Sequence& source, int length);

  int length() const { return int(parents_.size()); }
  // The shortest prefix that can still be kept, shared or continued. The state is that of this prefix.
  int floor() const { return floor_; }
  // The slots that come before any of a draft head's.
  int context() const { return context_; }
  // Returns the new slot.
  int append(int parent, bool is_draft = false);
  // Keeps the first `length` slots, and then those of `branch`, which move up to follow them.
  void keep(int length, const std::vector<int>& branch, ThreadPool& pool);
  // Frees what only prefixes shorter than `length` need, which may raise the floor as far as that.
  void release(int length, ThreadPool& pool);
  // The history of `slot`, itself included: the returned count of trunk slots, and then `branch`.
  int history(int slot, std::vector<int>& branch) const;
  int parent(int slot) const { return parents_[slot]; }

  CachedHead head(int index) const;
  // The first slot that a head's pages still have.
  int first_held(int head) const;
  float* vector(int index, int slot) const;
  float* inputs(int recurrence, int slot) const;
  float* state(int recurrence) const;
  // Memory that n sequences share counts as 1/n.
  double bytes() const;
  // All that a chain needs, in an order that depends only on its length and its floor.
  std::vector<Block> blocks() const;

 private:
  // One group's pages. Those before `first` are freed.
  struct PageTable {
    std::vector<std::shared_ptr<Memory>> pages;
    std::vector<std::byte*> starts;
    size_t first = 0;

    void truncate(size_t count);
  };

  // The pages of a group that are still read.
  std::pair<int, int> live_pages(size_t group) const;
  void make_writable(int slot);
  void move_slots(const std::vector<int>& from, int to, ThreadPool& pool);
  void advance_state(int length, ThreadPool& pool);

  const CacheLayout& layout_;
  std::vector<int> parents_;
  int trunk_ = 0, floor_ = 0, context_ = 0;
  std::vector<PageTable> tables_;  // by group
  std::shared_ptr<Memory> state_;  // if any layer is recurrent
};

}  // namespace forecheck
