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

  // Packs `count` rows, which are in this format or in one that it converts from. Returns false if a value is not
  // finite once stored. Threads may fill different rows at once.
  bool fill(int first_row, size_t count, size_t row_bytes, const std::byte* source, const std::string& source_format);
  // Sets the grid of an IQ2 or IQ3 format, whose entries are zero until then.
  void set_codebook(const std::vector<int64_t>& entries);
  // Dequantises one row. `out` must be padded to a multiple of kRowPadding.
  void read_row(int row, float* out) const;
  size_t input_bytes() const;  // the size of one row's prepared inputs
  // Converts a slice of `x` [rows of the batch, columns] into the input layout of `multiply`, in the slice's result.
  void prepare_inputs(const RowSlice& slice, const Value& x) const;
  // `out` is [rows of the batch, rows].
  ParallelLoop multiply(const Pass& pass, const Value& inputs, const Value& out, const FusedOps& epilogue) const;
  // Computes only the blocks of outputs that are on a row's shortlist. The rest are minus infinity.
  ParallelLoop multiply_listed(const Pass& pass, const Value& inputs, const Value& out) const;

  // The matrix has each expert's rows in turn. `x` has one input for all of a row's experts, or one for each.
  void multiply_experts(const Pass& pass, const Routing& routing, const Value& x, const Value& out) const;

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int block_columns() const { return format_.block_columns; }

 private:
  LoopCost cost(int64_t strips, int64_t rows) const;

  const Kernels& kernels_;
  const WeightFormat& format_;
  int rows_, columns_;
  Memory memory_;
  std::vector<uint32_t> codebook_;
  PackedMatrix packed_;
};

}  // namespace forecheck
