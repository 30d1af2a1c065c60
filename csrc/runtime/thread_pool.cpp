#include "runtime/thread_pool.h"

#include <unistd.h>

#include <chrono>

#include "runtime/support.h"

namespace forecheck {
namespace {

// Long enough to span the Python between two passes. After that a worker sleeps.
constexpr std::chrono::microseconds kSpinTime(2000);

// Spins briefly, and then offers the core to any thread that wants it. True once `ready` is.
template <class Ready>
bool spin(const Ready& ready) {
  for (int i = 0; i < 1024; i++) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

int ThreadPool::Share::claim(bool from_front) {
  for (uint64_t seen = range.load();;) {
    const uint32_t first = uint32_t(seen), end = uint32_t(seen >> 32);
    if (first >= end) return -1;
    if (range.compare_exchange_weak(seen, from_front ? seen + 1 : seen - (uint64_t(1) << 32)))
      return from_front ? first : end - 1;
  }
}

ThreadPool::ThreadPool(int threads) : threads_(threads), process_(getpid()), workers_(std::make_unique<Workers>()) {
  require(threads >= 1 && threads <= kMaxThreads, "the thread count must be from 1 to 1024");
  shares_ = std::make_unique<Share[]>(threads);
  try {
    for (int thread = 1; thread < threads; thread++) workers_->threads.emplace_back(&ThreadPool::work, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (getpid() == process_)
    stop();
  else
    static_cast<void>(workers_.release());
}

void ThreadPool::stop() {
  stopping_ = true;
  announce();
  for (std::thread& worker : workers_->threads) worker.join();
}

void ThreadPool::announce() {
  loops_++;
  if (sleepers_ > 0 && getpid() == process_) {
    const std::lock_guard lock(workers_->mutex);
    workers_->wake.notify_all();
  }
}

void ThreadPool::run(int count, const void* body, Call call) {
  if (count <= 1 || threads_ == 1) {
    for (int item = 0; item < count; item++) call(body, item, 0);
    return;
  }
  body_ = body;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads_; thread++) {
    const uint64_t first = uint64_t(count) * thread / threads_, end = uint64_t(count) * (thread + 1) / threads_;
    shares_[thread].range.store(first | end << 32, std::memory_order_release);
  }
  announce();
  drain(0);
  while (!spin([this] { return unfinished_ == 0; })) {
  }
}

// The body is read only after a claim, and the caller cannot move on before that item is counted.
// So a worker that arrives late simply joins the current loop.
void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int i = 0; i < threads_; i++) {
    Share& share = shares_[(thread + i) % threads_];
    for (int item; (item = share.claim(i == 0)) >= 0; finished++) call_(body_, item, thread);
  }
  if (finished) unfinished_ -= finished;
}

void ThreadPool::work(int thread) {
  for (uint64_t seen = 0;;) {
    const auto has_news = [&] { return loops_ != seen; };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin(has_news)) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(workers_->mutex);
      sleepers_++;
      workers_->wake.wait(lock, has_news);
      sleepers_--;
    }
    seen = loops_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace forecheck
