// The operations of hashed n-gram embeddings.
#include <algorithm>
#include <cmath>

#include "runtime/disk_table.h"
#include "runtime/dot.h"
#include "runtime/graph.h"
#include "runtime/support.h"

namespace forecheck {

// A convolution with one tap of 1 in each column is a delay line, so the tokens are cached like any recurrent state.
// Floats hold every token id exactly.
int Graph::recent_tokens(int count) {
  std::vector<float> delays(count * count);
  for (int back = 0; back < count; back++) delays[back * count + count - 1 - back] = 1;
  const auto repeat_token = [](const RowSlice& slice) {
    std::fill_n(slice.out(), slice.width, float(slice.row().token + 1));
  };
  return convolve(record_row_op({}, count, false, 0, repeat_token), std::move(delays));
}

int Graph::embed_ngrams(std::shared_ptr<DiskTable> table, std::vector<int64_t> multipliers,
                        std::vector<int64_t> offsets, std::vector<int64_t> sizes, int end_token) {
  require(table && multipliers.size() > 1 && multipliers.size() <= 64 && !sizes.empty() &&
              offsets.size() == sizes.size() && sizes.size() % (multipliers.size() - 1) == 0 &&
              sizes.size() <= size_t(kMaxSize / table->columns()),
          "embed_ngrams needs 2 to 64 multipliers, and the same number of heads for each length of n-gram");
  for (size_t head = 0; head < sizes.size(); head++)
    require(offsets[head] >= 0 && sizes[head] > 0 && sizes[head] <= table->rows() - offsets[head],
            "each head's rows must lie inside the table");
  const int longest = int(multipliers.size()), heads_each = int(sizes.size()) / (longest - 1);
  const int width = int(sizes.size()) * table->columns();
  const Value recent = value(recent_tokens(longest));
  return record_run({recent}, width, false, [=](const Pass& pass, const Value& out) {
    std::vector<int64_t> listed;
    for (int r = 0; r < pass.count(out); r++) {
      uint64_t hash = uint64_t(pass.rows[r].token) * multipliers[0];
      bool has_ended = false;
      for (int back = 1, head = 0; back < longest; back++) {
        const int token = int(pass.at(recent, r)[back]) - 1;
        has_ended |= token < 0 || token == end_token;
        hash ^= uint64_t(has_ended ? end_token : token) * multipliers[back];
        for (; head < back * heads_each; head++) {
          const int64_t remainder = int64_t(hash) % sizes[head];
          listed.push_back(offsets[head] + remainder + (remainder < 0 ? sizes[head] : 0));
        }
      }
    }
    std::vector<float> embeddings(size_t(pass.count(out)) * width);
    table->read(listed, embeddings.data());
    pass.for_rows(out, [&](int r) { std::copy_n(embeddings.data() + size_t(r) * width, width, pass.at(out, r)); });
  });
}

int Graph::root_similarity(int a_number, int b_number, int head_dim) {
  const Value a = value(a_number), b = value(b_number);
  require(head_dim > 0 && a.width == b.width && a.width % head_dim == 0, "root_similarity needs the same whole heads");
  return record_row_op({a, b}, a.width / head_dim, a.wanted_only, 0, [=](const RowSlice& slice) {
    for (int head = 0; head < slice.width; head++) {
      const float* left = slice.row_start(a) + head * head_dim;
      const float score = dot(left, slice.row_start(b) + head * head_dim, head_dim) / std::sqrt(float(head_dim));
      slice.out()[head] = score == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(score), 1e-6f)), score);
    }
  });
}

}  // namespace forecheck
