#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

namespace forecheck {

// From now on the pages that this thread touches first are dealt in turn to these NUMA nodes. False if the system
// cannot do that, or the user has set a policy.
bool interleave_memory(const std::vector<int>& nodes);

// Zeroed memory straight from the system, in huge pages where it has them.
class Memory {
 public:
  Memory() = default;
  explicit Memory(size_t bytes);
  Memory(Memory&& other) noexcept;
  Memory& operator=(Memory&& other) noexcept;
  ~Memory();

  // Makes room for `bytes`, and only those may be used. The contents are lost if it has to grow.
  void reserve(size_t bytes);
  // Tells AddressSanitizer that of the `room` bytes at `start`, only the first `used` may be touched.
  void fence(size_t start, size_t used, size_t room) const;

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(start_);
  }

  int loans() const { return loans_; }

 private:
  friend class Loan;

  void* start_ = nullptr;
  size_t bytes_ = 0;
  std::atomic<int> loans_{0};
};

// Keeps shared memory alive and unchanged for a reader, who is not charged a share of its size.
class Loan {
 public:
  explicit Loan(std::shared_ptr<Memory> memory) : memory_(std::move(memory)) { memory_->loans_++; }
  Loan(const Loan&) = delete;
  ~Loan() { memory_->loans_--; }

 private:
  std::shared_ptr<Memory> memory_;
};

}  // namespace forecheck
