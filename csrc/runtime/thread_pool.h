#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace forecheck {

// Roughly what a loop takes, which decides how many threads it repays.
struct Effort {
  int64_t cycles = 0;  // of one core's arithmetic
  int64_t bytes = 0;   // that come from memory

  Effort operator+(const Effort& other) const { return {cycles + other.cycles, bytes + other.bytes}; }
};

// A loop, as a larger machine would have divided it.
struct TracedLoop {
  double seconds_before;  // since the last one, on the calling thread alone
  int threads;
  int64_t bytes;
  std::vector<float> item_seconds;
};

// Runs loops on the calling thread and some persistent workers.
//
// Each thread starts on its own run of consecutive items, which keeps its memory reads
// unbroken, and then takes from the far end of the others'. A loop waits for items, never for
// threads, so a worker that is asleep or descheduled costs only its share of the speed.
class ThreadPool {
 public:
  static constexpr int kMaxThreads = 1024;

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return traced_threads_ ? traced_threads_ : threads_; }
  // Each further thread lengthens the barrier, so a small model's loops get fewer than a large one's.
  int threads_for(const Effort& effort) const;

  // Until `end_trace`, loops are divided for this many threads, and the caller runs and times every item.
  void begin_trace(int threads);
  std::vector<TracedLoop> end_trace();

  // Held by whoever runs loops: the pool serves one caller at a time.
  std::mutex& turn() { return turn_; }

  // Calls `body(item, thread)`, which must not throw, for each item below `count`.
  template <class Body>
  void for_each(int count, const Effort& effort, const Body& body) {
    run(count, effort, &body,
        [](const void* erased, int item, int thread) { (*static_cast<const Body*>(erased))(item, thread); });
  }

 private:
  using Call = void (*)(const void* body, int item, int thread);

  // Unclaimed items: the first in the low half, and the end in the high half.
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};
    int claim(bool from_front);
  };

  // What a forked child, which has no workers, must neither wait on nor destroy.
  struct Workers {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;
  };

  void run(int count, const Effort& effort, const void* body, Call call);
  void trace(int count, int threads, int64_t bytes, const void* body, Call call);
  void drain(int thread, int threads);
  void work(int thread);
  void announce(int threads);
  void stop();

  const int threads_;
  const pid_t process_;
  std::mutex turn_;
  std::unique_ptr<Share[]> shares_;
  std::unique_ptr<Workers> workers_;
  int traced_threads_ = 0;
  std::vector<TracedLoop> trace_;
  std::chrono::steady_clock::time_point traced_until_;
  alignas(128) std::atomic<uint64_t> loop_{0};  // its number, above 16 bits for its threads
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace forecheck
