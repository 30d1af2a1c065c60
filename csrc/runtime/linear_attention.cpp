#include "runtime/linear_attention.h"

#include <algorithm>
#include <numeric>

namespace forecheck {

namespace {

// Consecutive rows, each the parent of the next. `earlier` is the slots between the cached state and the first row.
struct Chain {
  int first, end;
  std::vector<int> earlier;
};

std::vector<Chain> make_chains(const std::vector<Row>& rows) {
  std::vector<Chain> chains;
  for (int r = 0; r < int(rows.size()); r++) {
    const Row& row = rows[r];
    if (r > 0 && rows[r - 1].sequence == row.sequence && rows[r - 1].slot == row.sequence->parent(row.slot)) {
      chains.back().end++;
      continue;
    }
    std::vector<int> earlier(row.trunk_length - row.sequence->min_restorable_length());
    std::iota(earlier.begin(), earlier.end(), row.sequence->min_restorable_length());
    earlier.insert(earlier.end(), row.branch.begin(), row.branch.end());
    earlier.pop_back();
    chains.push_back({r, r + 1, std::move(earlier)});
  }
  return chains;
}

}  // namespace

// The step has no output, so the key stands in for its query.
RecurrentStep LinearAttention::step(const float* inputs) const {
  const float* key = inputs + padded_dim();
  return {key, inputs, key[key_dim], key[key_dim + 1], key, nullptr};
}

void LinearAttention::advance(const float* inputs, int count, float* state) const {
  RecurrentStep steps[kPageSlots];
  for (int i = 0; i < count; i++) steps[i] = step(inputs + i * input_floats());
  kernel(steps, count, key_dim, value_dim(), state, nullptr);
}

void LinearAttention::operator()(const Pass& pass, const Value& out) const {
  const std::vector<Chain> chains = make_chains(pass.rows);
  size_t longest = 0;
  for (const Chain& chain : chains) longest = std::max(longest, chain.earlier.size() + chain.end - chain.first);
  const size_t segment_bytes = sizeof(float) * key_dim * kSegmentColumns;
  const size_t stride = segment_bytes + round_up<size_t>(longest * sizeof(RecurrentStep), 128);
  pass.scratch.reserve(pass.pool.threads() * stride);
  const int key_heads = keys.width / key_dim;
  const int64_t floats = heads() * state_floats();
  const LoopCost cost{floats * int64_t(pass.rows.size()) / 4, floats * 4 * int64_t(chains.size())};
  pass.pool.for_each(heads(), cost, [&](int head, int thread) {
    const int recurrence = first_recurrence + head;
    const int key_column = (is_tiled ? head % key_heads : head / (heads() / key_heads)) * key_dim;
    std::byte* const scratch = pass.scratch.data() + thread * stride;
    RecurrentStep* const steps = reinterpret_cast<RecurrentStep*>(scratch + segment_bytes);
    for (const Chain& chain : chains) {
      const Sequence& sequence = *pass.rows[chain.first].sequence;
      int count = 0;
      for (int slot : chain.earlier) steps[count++] = step(sequence.inputs(recurrence, slot));
      for (int r = chain.first; r < chain.end; r++, count++) {
        float* inputs = sequence.inputs(recurrence, pass.rows[r].slot);
        std::copy_n(pass.at(values, r) + head * value_dim(), value_dim(), inputs);
        float* gates = std::copy_n(pass.at(keys, r) + key_column, key_dim, inputs + padded_dim());
        gates[0] = pass.at(decays, r)[head];
        gates[1] = pass.at(betas, r)[head];
        steps[count] = step(inputs);
        steps[count].query = pass.at(queries, r) + key_column;
        steps[count].out = pass.at(out, r) + head * value_dim();
      }
      kernel(steps, count, key_dim, value_dim(), sequence.state(recurrence), reinterpret_cast<float*>(scratch));
    }
  });
}

}  // namespace forecheck
