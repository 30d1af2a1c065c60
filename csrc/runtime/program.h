#pragma once

#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "runtime/graph.h"
#include "runtime/schedule.h"

namespace forecheck {

// A recorded graph, ready to run batches, with the sequences that it has cached.
// Calls from several threads take turns.
class Program {
 public:
  // A token, its sequence, its parent's slot, and whether its output is wanted.
  using Request = std::tuple<int, int64_t, std::optional<int>, bool>;

  // `output` is that of the graph's last stage, and must hold the wanted rows only.
  Program(const Graph& graph, int output, std::shared_ptr<ThreadPool> pool);

  int output_width(int stage = 0) const { return this->stage(stage).output.width; }
  size_t output_stride(int stage = 0) const { return strides_[this->stage(stage).output.buffer]; }

  // Appends each row to its sequence. `out` is [wanted rows, output_stride]. If this throws, the sequences are as they
  // were.
  void run(const std::vector<Request>& batch, float* out, int stage = 0, Shortlists shortlists = {});
  // As `Sequence::keep`. A sequence begins when it is first named, and ends when nothing is kept.
  void keep(int64_t sequence, int length, const std::vector<int>& branch);
  // As `Sequence::release`. Returns the floor.
  int release(int64_t sequence, int length);
  // Makes `sequence` the first `length` slots of `source`.
  void fork(int64_t source, int64_t sequence, int length);
  size_t cache_bytes();
  // As `Sequence::blocks`.
  std::vector<Sequence::Block> blocks(int64_t sequence);
  // Makes `sequence` a chain of `length` slots with this floor, whose blocks the caller is to fill.
  void allocate(int64_t sequence, int length, int floor);
  // How many steps a stage takes. Most are one loop, or none if it has too little work to share.
  int steps(int stage = 0) const { return int(steps_[&this->stage(stage) - stages_.data()].size()); }

 private:
  const Graph::Stage& stage(int number) const;
  size_t place_buffers(const std::vector<Step>& steps, int output);
  void execute(Pass& pass, float* out, int stage);
  void trim(int64_t sequence, int length, const std::vector<int>& branch);

  const std::vector<Operation> operations_;
  const std::vector<size_t> strides_;
  const std::vector<Graph::Stage> stages_;
  const CacheLayout layout_;
  const int token_limit_;
  const std::shared_ptr<ThreadPool> pool_;
  std::vector<std::vector<Step>> steps_;  // by stage
  // Each buffer's start in `activations_`, and each stage's total, in floats for each row of the batch.
  std::vector<size_t> starts_, row_floats_;
  Memory activations_, scratch_;
  std::map<int64_t, Sequence> sequences_;
};

}  // namespace forecheck
