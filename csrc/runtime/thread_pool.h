#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace forecheck {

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

  int threads() const { return threads_; }

  // Held by whoever runs loops: the pool serves one caller at a time.
  std::mutex& turn() { return turn_; }

  // Calls `body(item, thread)`, which must not throw, for each item below `count`.
  template <class Body>
  void for_each(int count, const Body& body) {
    run(count, &body,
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

  void run(int count, const void* body, Call call);
  void drain(int thread);
  void work(int thread);
  void announce();
  void stop();

  const int threads_;
  const pid_t process_;
  std::mutex turn_;
  std::unique_ptr<Share[]> shares_;
  std::unique_ptr<Workers> workers_;
  alignas(128) std::atomic<uint64_t> loops_{0};
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace forecheck
