#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/attention.h"
#include "runtime/matrix.h"

namespace forecheck {

// Records a model's operations once, for `Program` to replay. Each method checks its shapes, and
// takes and returns values by number.
class Graph {
 public:
  // A run of operations that is replayed by itself. The first is a model's pass, and the others are its draft head's.
  // They share its cache, where their rows take slots that must be dropped before its next pass.
  struct Stage {
    size_t first = 0, end = 0;  // in `operations`
    Value output{};
    bool uses_cache = false;  // If not, its rows take no slots.
  };

  // `cache_format` is that of the keys and values.
  explicit Graph(const Kernels& kernels, const std::string& cache_format = "f16");

  int embed(std::shared_ptr<Matrix> table);
  // A position past the table's end, which only a draft reaches, gets the last row.
  int embed_positions(std::shared_ptr<Matrix> table);
  int linear(int x, std::shared_ptr<Matrix> weights);
  // As `linear`, but only for the outputs on each row's shortlist, if the pass has any. The rest are minus infinity.
  int linear_listed(int x, std::shared_ptr<Matrix> weights);
  // Puts column i at `places[i]`, unless that is negative, among `width` columns of minus infinity. With a routing, `x`
  // is the result of an `expert_linear`, and `places` are those of its matrix's rows.
  int scatter(int x, std::vector<int> places, int width, std::optional<int> routing);
  int concat(int a, int b);
  int columns(int x, int start, int width);
  // Those columns of each head, side by side.
  int head_columns(int x, int head_dim, int start, int width);
  // Of two values, the second may have every row where the first has only the wanted ones.
  int add(int a, int b);
  // `b` may be a single column.
  int multiply(int a, int b);
  int affine(int x, std::vector<float> scale, std::vector<float> shift);
  // Subtracts each row's mean.
  int centre(int x);
  // Normalises each run of columns that is as long as `weight`: the whole row, or each head.
  int rms_norm(int x, std::vector<float> weight, float epsilon);
  // Both GELUs are the tanh form.
  int gelu(int x);
  int silu(int x);
  int sigmoid(int x);
  // exp(rate * softplus(x)), with a rate for each of a few columns.
  int decay(int x, std::vector<float> rates);
  // cap * tanh(x / cap)
  int soft_cap(int x, float cap);
  int silu_gate(int gate, int up);
  int gelu_gate(int gate, int up);
  // g * sigmoid(alpha * g) * (u + 1), where g is `gate` up to `limit`, and u is `up` within it.
  int clamped_gate(int gate, int up, float alpha, float limit);
  // The cosines and sines of each row's position times `frequencies`, times `gain`. If they are `fixed`, every row
  // has the position that follows its sequence's context.
  int angles(std::vector<float> frequencies, float gain, bool fixed);
  // Turns as much of each head as the angles are wide.
  int rotate(int x, int angles, int head_dim);

  // Caches the keys and values, and lets each row's queries attend to its history: all of it, or the
  // last `window` positions. `sinks` is empty, or has for each query head a logit without a value.
  int attend(int queries, int keys, int values, int head_dim, float scale, std::optional<int> window,
             std::vector<float> sinks);
  // Only caches them: in a new layer, or in that of an `earlier` store. The result is no more than the layer's name.
  int store(int keys, int values, int head_dim, std::optional<int> window, std::optional<int> earlier);
  // Attends to the keys and values of the `attend` or `store` whose result is `earlier`, and caches nothing. `view`
  // names a `View`.
  int attend_shared(int queries, int earlier, float scale, std::string view);
  // Caches `x` for each row's children: in a new place, or in that of an `earlier` one. A row that it lacks gets zeros.
  int remember(int x, std::optional<int> earlier);
  // What each row's parent has in the place of that `remember`, or zeros.
  int recall(int remembered);
  // For each head, state = decay * state + strength * key (value - decay * key' state), and the result is query' state.
  // `decays` and `strengths` have a column for each head. Heads may share queries and keys: in runs, or else in turn.
  int delta_rule(int queries, int keys, int values, int decays, int strengths, int key_dim, bool is_tiled);
  // Weighs each column's last few values in a row's history. `weights` is [columns, taps], the row's own last.
  int convolve(int x, std::vector<float> weights);

  // Chooses each row's `active` experts. Their weights are a softmax, of all the logits or of theirs, times `scales`.
  int route(int logits, int active, bool renormalise, std::vector<float> scales);
  // Gives [rows, active * padded outputs]. Each expert's rows of `weights`, and of any `bias`, are padded to a
  // multiple of kRowPadding. `x` is such a result too, or one input for all of a row's experts.
  int expert_linear(int x, int routing, std::shared_ptr<Matrix> weights, std::vector<float> bias);
  // The weighted sum of each row's experts, in the order of their ranks.
  int combine(int x, int routing, int width);

  // Drops the rows whose logits nobody asked for.
  int wanted_rows(int x);
  // Later operations form another stage, and cannot read the values of this one.
  void end_stage(int output);

  int width(int x) const { return value(x).width; }
  Value value(int number) const;
  const std::vector<Operation>& operations() const { return operations_; }
  const std::vector<size_t>& strides() const { return strides_; }
  // The last one ends here, with this output.
  std::vector<Stage> stages(int output) const;
  const CacheLayout& layout() const { return layout_; }
  int token_limit() const { return token_limit_; }

 private:
  using Unary = void (*)(const float*, int, float*);

  using Run = std::function<void(const Pass&, const Value& result)>;

  // Adds an operation with a new buffer. The caller says what it does.
  Operation& record(std::vector<Value> inputs, int width, bool wanted_only, int granule = 0);
  // These return the number of the result.
  int record_map(std::vector<Value> inputs, int width, bool wanted_only, int granule,
                 std::function<void(const Piece&)> map);
  int record_run(std::vector<Value> inputs, int width, bool wanted_only, Run run);
  int latest() const { return int(values_.size()) - 1; }
  // Adds a map that calls `run(x, width, out)` on some columns of a row.
  template <class Kernel>
  int rowwise(const Value& x, int granule, Kernel run);
  // The inputs of a product with `x`.
  Value prepare(const Value& x, std::shared_ptr<Matrix> weights);
  int elementwise(Unary kernel, int x);
  template <class Kernel>
  int elementwise(Kernel kernel, int a, int b);
  CachedLayer add_layer(const Value& keys, const Value& values, int head_dim, std::optional<int> window);
  // Queries or keys, as the cache's format wants them.
  Value spread(const Value& heads, int head_dim);
  int record_store(const CachedLayer& layer, const Value& keys, const Value& values);
  int record_attend(const CachedLayer& layer, const Value& queries, float scale, std::vector<float> sinks, View view);
  const Routing& routing(int number, const Value& x) const;

  const Kernels& kernels_;
  std::vector<Value> values_;
  std::vector<size_t> strides_;  // by buffer
  std::vector<Operation> operations_;
  std::vector<Stage> stages_{1};
  CacheLayout layout_;
  std::map<int, CachedLayer> cached_layers_;  // by the result of their `attend` or `store`
  std::map<int, int> vectors_;                // by the result of their `remember`
  std::map<int, Routing> routings_;           // by the result of their `route`
  int token_limit_ = 0;
};

}  // namespace forecheck
