#include "runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

#include "runtime/support.h"

#ifdef __linux__
#include <sys/syscall.h>
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace forecheck {

bool interleave_memory(const std::vector<int>& nodes) {
  constexpr int kNodes = 1024, kWordBits = 8 * sizeof(long);
  unsigned long mask[kNodes / kWordBits] = {};
  for (int node : nodes) {
    require(node >= 0 && node < kNodes, "no such NUMA node");
    mask[node / kWordBits] |= 1ul << node % kWordBits;
  }
#ifdef __linux__
  // The C library has no wrappers for these system calls, and libnuma is seldom installed.
  constexpr int kDefault = 0, kInterleave = 3;
  int policy = kDefault;
  return syscall(SYS_get_mempolicy, &policy, nullptr, 0ul, nullptr, 0ul) == 0 && policy == kDefault &&
         syscall(SYS_set_mempolicy, kInterleave, mask, kNodes + 1ul) == 0;
#else
  static_cast<void>(mask);
  return false;
#endif
}

#ifdef __SANITIZE_ADDRESS__

// AddressSanitizer guards only the heap, so sanitized builds allocate there.
Memory::Memory(size_t bytes) : bytes_(bytes) {
  if (posix_memalign(&start_, sysconf(_SC_PAGESIZE), bytes)) throw std::bad_alloc();
  std::memset(start_, 0, bytes);
}

Memory::~Memory() { std::free(start_); }

void Memory::shrink(size_t bytes) {
  asan_limit(0, std::min(bytes, bytes_), bytes_);
  bytes_ = std::min(bytes, bytes_);
}

void Memory::asan_limit(size_t start, size_t used, size_t room) const {
  ASAN_UNPOISON_MEMORY_REGION(data() + start, used);
  ASAN_POISON_MEMORY_REGION(data() + start + used, room - used);
}

#else

constexpr size_t kHugePage = 2 << 20;

Memory::Memory(size_t bytes) : bytes_(round_up(bytes ? bytes : 1, size_t(sysconf(_SC_PAGESIZE)))) {
  // A huge page must be aligned, so map extra and trim both ends.
  const size_t slack = bytes_ >= kHugePage ? kHugePage : 0;
  void* mapped = mmap(nullptr, bytes_ + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const size_t lead = slack ? -reinterpret_cast<uintptr_t>(mapped) % kHugePage : 0;
  start_ = static_cast<std::byte*>(mapped) + lead;
  if (lead) munmap(mapped, lead);
  if (slack) munmap(data() + bytes_, slack - lead);
#ifdef MADV_HUGEPAGE
  madvise(start_, bytes_, MADV_HUGEPAGE);
#endif
}

Memory::~Memory() {
  if (start_) munmap(start_, bytes_);
}

void Memory::shrink(size_t bytes) {
  const size_t kept = round_up(bytes ? bytes : 1, size_t(sysconf(_SC_PAGESIZE)));
  if (kept < bytes_) munmap(data() + kept, std::exchange(bytes_, kept) - kept);
}

void Memory::asan_limit(size_t, size_t, size_t) const {}

#endif

Memory::Memory(Memory&& other) noexcept { *this = std::move(other); }

Memory& Memory::operator=(Memory&& other) noexcept {
  std::swap(start_, other.start_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

void Memory::reserve(size_t bytes) {
  if (bytes > bytes_) *this = Memory(bytes);
  asan_limit(0, bytes, bytes_);
}

}  // namespace forecheck
