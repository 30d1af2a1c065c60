#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/matrix.h"
#include "runtime/pass.h"

namespace forecheck {

// Records a model's operations once, for `Program` to replay. Each method checks its shapes, and
// takes and returns values by number.
class Graph {
 public:
  struct Operation {
    std::vector<int> reads;  // buffers
    int writes;
    std::function<void(const Pass&)> run;
  };

  explicit Graph(const Kernels& kernels) : kernels_(kernels) {}

  int embed(std::shared_ptr<Matrix> table);
  int linear(int x, std::shared_ptr<Matrix> weights);
  int columns(int x, int start, int width);
  int add(int a, int b);
  int rms_norm(int x, std::vector<float> weight, float epsilon);
  int silu_gate(int gate, int up);
  // The cosines and sines of each row's position times `frequencies`.
  int angles(std::vector<float> frequencies);
  int rotate(int x, int angles);
  // Caches the keys and values, and lets each row's queries attend to its history.
  int attend(int queries, int keys, int values, int head_dim, float scale);
  // Drops the rows whose logits nobody asked for.
  int wanted_rows(int x);

  Value value(int number) const;
  const std::vector<Operation>& operations() const { return operations_; }
  const std::vector<size_t>& strides() const { return strides_; }
  const PageLayout& layout() const { return layout_; }
  int token_limit() const { return token_limit_; }

 private:
  using Binary = void (*)(const float*, const float*, int, float*);

  // Adds an operation that calls `run(pass, out)` on a new buffer.
  template <class Run>
  int record(const std::vector<Value>& inputs, int width, bool wanted_only, Run run);
  int elementwise(Binary kernel, int a, int b);

  const Kernels& kernels_;
  std::vector<Value> values_;
  std::vector<size_t> strides_;  // by buffer
  std::vector<Operation> operations_;
  PageLayout layout_;
  int token_limit_ = 0;
};

}  // namespace forecheck
