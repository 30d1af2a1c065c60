#pragma once

#include <functional>
#include <vector>

#include "runtime/pass.h"

namespace forecheck {

// Some columns of one row.
struct Piece {
  const Pass& pass;
  const Value& result;
  int batch_row, first, width;

  const Row& row() const { return pass.rows[batch_row]; }
  int index() const { return pass.in_value(result, batch_row); }
  float* whole(const Value& value) const { return pass.at(value, pass.in_value(value, batch_row)); }
  float* of(const Value& value) const { return whole(value) + first; }
  float* out() const { return of(result); }
};

// Independent items for the threads of a loop.
struct Work {
  int items = 0;
  Effort effort;
  std::function<void(int item)> run;
};

struct Maps;

// A step of a graph, of one of three kinds. The last two apply an epilogue to each part of their result, while it is
// still in the cache of the thread that made it.
struct Operation {
  std::vector<Value> inputs;
  Value result;
  // It can be divided at multiples of `granule` of its `width` columns, which then need only the same columns of the
  // inputs that are as wide. Without a granule it cannot.
  int width, granule;
  bool stores = false;  // whether it is a map that writes to the cache

  // A map works on each row alone.
  std::function<void(const Piece&)> map = {};
  // A product is one loop, which others may share.
  std::function<Work(const Pass&, const Value& result, const Maps& epilogue)> plan = {};
  // Anything else runs its own loops.
  std::function<void(const Pass&, const Value& result, const Maps& epilogue)> run = {};
};

// Maps that one thread applies in turn to a part of a row, with no barrier between them.
struct Maps {
  std::vector<const Operation*> operations;
  int parts = 0;  // the most into which they all divide

  // To parts [first, end).
  void apply(const Pass& pass, int batch_row, int first, int end) const {
    for (const Operation* operation : operations)
      if (const int columns = operation->width / parts; pass.has(operation->result, batch_row))
        operation->map({pass, operation->result, batch_row, first * columns, (end - first) * columns});
  }
};

}  // namespace forecheck
