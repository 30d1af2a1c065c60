#include "runtime/matrix.h"

#include <algorithm>

#include "runtime/support.h"

namespace forecheck {

Format find_format(const std::string& name) {
  const char* const names[kFormatCount] = {"bf16", "f16",  "f32",  "q8_0", "q4_0", "q4_1",
                                           "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"};
  const auto found = std::find(std::begin(names), std::end(names), name);
  require(found != std::end(names), "no such weights format");
  return Format(found - names);
}

size_t Matrix::packed_bytes(const Kernels& kernels, Format format, int rows, int columns) {
  require(rows > 0 && rows <= kMaxSize && columns > 0 && columns <= kMaxSize,
          "a matrix has 1 to 2^24 rows and columns");
  const MatrixKernels& layout = kernels.matrix[int(format)];
  return layout.block_bytes * round_up(rows, kStripRows) * divide_up(columns, layout.block_columns);
}

Matrix::Matrix(const Kernels& kernels, Format format, int rows, int columns)
    : kernels_(kernels),
      format_(format),
      rows_(rows),
      columns_(columns),
      memory_(packed_bytes(kernels, format, rows, columns)),
      strip_bytes_(packed_bytes(kernels, format, kStripRows, columns)) {}

int Matrix::segments() const { return divide_up(columns_, kSegmentColumns); }
int Matrix::strips() const { return divide_up(rows_, kStripRows); }

bool Matrix::fill(int first_row, size_t count, size_t row_bytes, const std::byte* source, Format source_format) {
  const MatrixKernels& stored = kernels_.matrix[int(source_format)];
  const bool repacks = source_format == format_ && stored.repack;
  require(repacks || (kernels().convert && source_format <= Format::q8_0), "no conversion between these formats");
  require(!stored.repack || columns_ % stored.block_columns == 0, "a source row must be whole blocks");
  require(row_bytes == stored.block_bytes * columns_ / stored.block_columns, "a source row has the wrong length");
  require(first_row >= 0 && first_row <= rows_ && count <= size_t(rows_ - first_row), "the rows do not fit the matrix");
  bool finite = true;
  for (int row = first_row; row < first_row + int(count); row++, source += row_bytes) {
    std::byte* target = strip(row / kStripRows);
    finite &= repacks ? stored.repack(source, columns_ / stored.block_columns, target, row % kStripRows)
                      : kernels().convert(source, source_format, columns_, target, row % kStripRows);
  }
  return finite;
}

void Matrix::read_row(int row, float* out) const {
  kernels().unpack(strip(row / kStripRows), row % kStripRows, segments(), out);
}

}  // namespace forecheck
