// How fast bare loops read memory. For each line of input it prints "pattern,GB/s" for each pattern.
// Arguments: the bytes to read, and the threads.
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

using HalfLine = uint64_t __attribute__((vector_size(32)));
struct Line {
  HalfLine halves[2];
};

constexpr size_t kChunkLines = 1 << 17;
std::atomic<uint64_t> sink;

// The streams are a little shorter than an even split, so that they fall on different sets of the caches.
template <int kStreams, int kLinesAhead>
size_t read_chunk(const Line* chunk) {
  constexpr size_t kLines = kChunkLines / kStreams - 64 / kStreams;
  HalfLine sum = {};
  for (size_t i = 0; i < kLines; i++)
    for (int stream = 0; stream < kStreams; stream++) {
      const Line* line = chunk + stream * kLines + i;
      if (kLinesAhead) __builtin_prefetch(line + kLinesAhead, 0, 2);
      sum += line->halves[0] + line->halves[1];
    }
  sink += sum[0] + sum[1] + sum[2] + sum[3];
  return kStreams * kLines * sizeof(Line);
}

template <int kStreams, int kLinesAhead>
void measure(const Line* memory, size_t chunks, int threads) {
  std::atomic<size_t> next = 0, bytes = 0;
  std::vector<std::thread> workers;
  const auto started = std::chrono::steady_clock::now();
  for (int thread = 0; thread < threads; thread++)
    workers.emplace_back([&] {
      for (size_t i; (i = next++) < chunks;) bytes += read_chunk<kStreams, kLinesAhead>(memory + i * kChunkLines);
    });
  for (std::thread& thread : workers) thread.join();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - started;
  std::cout << kStreams << (kLinesAhead ? " prefetched," : ",") << bytes / seconds.count() / 1e9 << "\n";
}

template <int... kStreams>
void measure_all(const Line* memory, size_t chunks, int threads) {
  (measure<kStreams, 0>(memory, chunks, threads), ...);
  (measure<kStreams, 8 + 32 / kStreams>(memory, chunks, threads), ...);
  std::cout << std::endl;
}

int main(int, char** arguments) {
  constexpr size_t kChunkBytes = kChunkLines * sizeof(Line);
  const size_t chunks = std::stoull(arguments[1]) / kChunkBytes + 1;
  void* memory = std::aligned_alloc(kChunkBytes, chunks * kChunkBytes);
  if (!memory) return 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, chunks * kChunkBytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, chunks * kChunkBytes);
  for (std::string line; std::getline(std::cin, line);)
    measure_all<1, 2, 4, 8, 16>(static_cast<const Line*>(memory), chunks, std::stoi(arguments[2]));
}
