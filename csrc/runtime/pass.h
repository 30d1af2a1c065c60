#pragma once

#include <vector>

#include "runtime/memory.h"
#include "runtime/sequence.h"
#include "runtime/thread_pool.h"

namespace forecheck {

// Some columns of a buffer of floats, with a row for each row of the batch or only for the wanted ones.
struct Value {
  int buffer, offset, width;
  bool wanted_only;
};

struct Row {
  int token;
  Sequence* sequence;
  int slot;
  int trunk;  // with `branch`, the slots that this row sees
  std::vector<int> branch;

  int position() const { return trunk + int(branch.size()) - 1; }
};

// A shortlist is made of blocks of this many consecutive outputs.
constexpr int kListedBlock = 32;

// For each wanted row, whether each block is on its list.
struct Shortlists {
  const uint8_t* flags = nullptr;  // [wanted rows, blocks]
  size_t blocks = 0;
};

// Everything that an operation may touch while a batch runs.
struct Pass {
  struct Buffer {
    float* data;
    size_t stride;
  };

  ThreadPool& pool;
  Memory& scratch;
  std::vector<Row> rows;
  std::vector<int> wanted;
  std::vector<int> wanted_before;  // for each row, and for the end: how many earlier rows are wanted
  std::vector<Buffer> buffers;
  Shortlists shortlists;

  int count(const Value& value) const { return int(value.wanted_only ? wanted.size() : rows.size()); }
  size_t stride(const Value& value) const { return buffers[value.buffer].stride; }
  float* at(const Value& value, int row) const {
    return buffers[value.buffer].data + row * stride(value) + value.offset;
  }

  // The place in the batch of a value's row.
  int in_batch(const Value& value, int row) const { return value.wanted_only ? wanted[row] : row; }
  // The reverse.
  int in_value(const Value& value, int batch_row) const {
    return value.wanted_only ? wanted_before[batch_row] : batch_row;
  }
  bool has(const Value& value, int batch_row) const {
    return !value.wanted_only || wanted_before[batch_row + 1] > wanted_before[batch_row];
  }

  template <class Body>
  void for_rows(const Value& value, const Body& body) const {
    pool.for_each(count(value), {int64_t(count(value)) * value.width}, [&](int row, int) { body(row); });
  }
};

}  // namespace forecheck
