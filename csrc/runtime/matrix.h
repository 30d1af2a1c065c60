#pragma once

#include "kernels/kernels.h"
#include "runtime/memory.h"

namespace forecheck {

// Weights [rows, columns], packed for one kernel path.
class Matrix {
 public:
  Matrix(const Kernels& kernels, Format format, int rows, int columns);

  static size_t packed_bytes(const Kernels& kernels, Format format, int rows, int columns);

  // Packs `count` rows of floats. False if a value is not finite once stored.
  // Threads may fill different rows at once.
  bool fill(int first_row, int count, const std::byte* source, Format source_format);
  // `out` needs its padding.
  void read_row(int row, float* out) const;

  const MatrixKernels& kernels() const { return kernels_; }
  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int blocks() const;
  int strips() const;
  std::byte* strip(int index) const;

 private:
  const MatrixKernels& kernels_;
  int rows_, columns_;
  Memory memory_;
};

}  // namespace forecheck
