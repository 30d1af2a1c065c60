#pragma once

#include <string>

#include "kernels/kernels.h"
#include "runtime/memory.h"
#include "runtime/operation.h"
#include "runtime/routing.h"

namespace forecheck {

// Weights [rows, columns], packed for one kernel path.
class Matrix {
 public:
  Matrix(const Kernels& kernels, const std::string& format, int rows, int columns);

  static size_t packed_bytes(const Kernels& kernels, const std::string& format, int rows, int columns);

  // Packs `count` rows, which are in this format, or in one that it converts from. False if a value
  // is not finite once stored. Threads may fill different rows at once.
  bool fill(int first_row, size_t count, size_t row_bytes, const std::byte* source, const std::string& source_format);
  // For a format whose blocks hold indices. Until then its entries are zero.
  void set_codebook(const std::vector<int64_t>& entries);
  // `out` needs its padding.
  void read_row(int row, float* out) const;
  size_t input_bytes() const;  // of one row
  // Converts a piece of `x` [rows of the batch, columns] into the inputs of a product, which fill its result's buffer.
  void prepare(const Piece& piece, const Value& x) const;
  // `out` is [rows of the batch, rows].
  Work multiply(const Pass& pass, const Value& inputs, const Value& out, const Maps& epilogue) const;
  // Only the blocks of outputs that are on a row's shortlist. The rest are minus infinity.
  Work multiply_listed(const Pass& pass, const Value& inputs, const Value& out) const;

  // Its rows are those of each expert in turn. `x` has one input for all of a row's experts, or one for each.
  void multiply_experts(const Pass& pass, const Routing& routing, const Value& x, const Value& out) const;

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int block_columns() const { return format_.block_columns; }

 private:
  // Of so many strips, against so many rows each.
  Effort effort(int64_t strips, int64_t rows) const;

  const Kernels& kernels_;
  const Format& format_;
  int rows_, columns_;
  Memory memory_;
  std::vector<uint32_t> codebook_;
  Packed packed_;
};

}  // namespace forecheck
