#include "runtime/matrix.h"

#include "runtime/support.h"

namespace forecheck {

size_t Matrix::packed_bytes(const Kernels& kernels, Format format, int rows, int columns) {
  require(rows > 0 && rows <= kMaxSize && columns > 0 && columns <= kMaxSize,
          "a matrix has 1 to 2^24 rows and columns");
  return kernels.matrix[int(format)].block_bytes * divide_up(rows, kStripRows) * divide_up(columns, kBlockColumns);
}

Matrix::Matrix(const Kernels& kernels, Format format, int rows, int columns)
    : kernels_(kernels.matrix[int(format)]),
      rows_(rows),
      columns_(columns),
      memory_(packed_bytes(kernels, format, rows, columns)) {}

int Matrix::blocks() const { return divide_up(columns_, kBlockColumns); }
int Matrix::strips() const { return divide_up(rows_, kStripRows); }
std::byte* Matrix::strip(int index) const { return memory_.data() + kernels_.block_bytes * blocks() * index; }

bool Matrix::fill(int first_row, int count, const std::byte* source, Format source_format) {
  require(first_row >= 0 && count >= 0 && count <= rows_ - first_row, "the rows do not fit the matrix");
  const size_t row_bytes = size_t(columns_) * (source_format == Format::f32 ? 4 : 2);
  bool finite = true;
  for (int row = first_row; row < first_row + count; row++, source += row_bytes)
    finite &= kernels_.pack(source, source_format, columns_, strip(row / kStripRows), row % kStripRows);
  return finite;
}

void Matrix::read_row(int row, float* out) const {
  kernels_.unpack(strip(row / kStripRows), row % kStripRows, blocks(), out);
}

}  // namespace forecheck
