#pragma once

#include <functional>
#include <vector>

#include "runtime/pass.h"

namespace forecheck {

// Columns [first, first + width) of one row: the unit that a row op works on.
struct RowSlice {
  const Pass& pass;
  const Value& result;
  int batch_row, first, width;

  const Row& row() const { return pass.rows[batch_row]; }
  int index() const { return pass.to_value_row(result, batch_row); }
  float* row_start(const Value& value) const { return pass.at(value, pass.to_value_row(value, batch_row)); }
  float* data(const Value& value) const { return row_start(value) + first; }
  float* out() const { return data(result); }
};

// Independent work items for the thread pool.
struct ParallelLoop {
  int items = 0;
  LoopCost cost;
  std::function<void(int item)> run;
};

struct FusedOps;
class Matrix;

// A node of the graph, with exactly one of `row_op`, `plan_matmul` and `run`. The last two apply an epilogue of row ops
// to each part of their result, while it is still in the CPU cache of the thread that made it.
struct Operation {
  std::vector<Value> inputs;
  Value result;
  // The `width` columns may be split at multiples of `granularity`, unless that is 0. A part then needs only the same
  // columns of the inputs that are as wide.
  int width, granularity;
  bool writes_cache = false;  // only ever true for a row op

  // A row op works on each row alone.
  std::function<void(const RowSlice&)> row_op = {};
  // A matmul is one loop, which other operations may share.
  std::function<ParallelLoop(const Pass&, const Value& result, const FusedOps& epilogue)> plan_matmul = {};
  const Matrix* weights = nullptr;  // the matmul's, which `plan_matmul` keeps alive
  // Any other operation runs its own loops.
  std::function<void(const Pass&, const Value& result, const FusedOps& epilogue)> run = {};
};

// Row ops that one thread applies in turn to a part of a row, with no barrier between them.
struct FusedOps {
  std::vector<const Operation*> operations;
  int parts = 0;  // the most parts into which all the operations can split a row

  // Applies the operations to parts [first, end) of a row.
  void apply(const Pass& pass, int batch_row, int first, int end) const {
    for (const Operation* operation : operations)
      if (const int columns = operation->width / parts; pass.has_row(operation->result, batch_row))
        operation->row_op({pass, operation->result, batch_row, first * columns, (end - first) * columns});
  }
};

}  // namespace forecheck
