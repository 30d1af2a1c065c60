#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/memory.h"
#include "runtime/operation.h"
#include "runtime/routing.h"
#include "runtime/weight_cache.h"

namespace forecheck {

// Weights [rows, columns], packed for one kernel path.
//
// A matrix is divided into chunks of rows, which are packed separately. One in memory is a single chunk. The chunks of
// a streamed one belong to a `WeightCache`, and are filled again whenever that asks for them.
class Matrix {
 public:
  Matrix(const Kernels& kernels, const std::string& format, int rows, int columns);
  // A streamed matrix. `chunk_rows` is a multiple of kRowPadding.
  Matrix(const Kernels& kernels, const std::string& format, int rows, int columns, std::shared_ptr<WeightCache> cache,
         int chunk_rows, WeightCache::Access access);

  static size_t packed_bytes(const Kernels& kernels, const std::string& format, int rows, int columns);

  // Packs `count` rows, which are in this format or in one that it converts from. Returns false if a value is not
  // finite once stored. Threads may fill different rows at once. If the matrix is streamed, the rows must lie in
  // one chunk that is being read.
  bool fill(int first_row, size_t count, size_t row_bytes, const std::byte* source, const std::string& source_format);
  // Sets the grid of an IQ1, IQ2 or IQ3 format, whose entries are zero until then.
  void set_codebook(const std::vector<int64_t>& entries);
  // Declares that rows [first, end) are `factor` times their stored values. Calls must name rows in ascending order.
  void scale_rows(int first, int end, float factor);
  // Declares that the stored rows expect rotated inputs. Column i of those is `signs[i]` times input `order[i]`, and
  // then every `size` columns take the Hadamard transform. Call it before the matrix joins a graph.
  void set_rotation(int size, std::vector<float> signs, std::vector<int> order);
  // Dequantises one row of a matrix in memory. `out` must be padded to a multiple of kRowPadding.
  void read_row(int row, float* out) const;
  // Dequantises the row of each token of the batch, from a streamed matrix.
  void embed_streamed(const Pass& pass, const Value& out) const;
  size_t input_bytes() const;  // the size of one row's prepared inputs
  // Converts a slice of `x` [rows of the batch, columns] into the input layout of `multiply`, in the slice's result.
  void prepare_inputs(const RowSlice& slice, const Value& x) const;
  // `out` is [rows of the batch, rows]. A streamed matrix multiplies at once, and returns a loop for the epilogue.
  ParallelLoop multiply(const Pass& pass, const Value& inputs, const Value& out, const FusedOps& epilogue) const;
  // Computes only the blocks of outputs that are on a row's shortlist. The rest are minus infinity.
  ParallelLoop multiply_listed(const Pass& pass, const Value& inputs, const Value& out) const;

  // The matrix has each expert's rows in turn, as one chunk if it is streamed. `x` has one input for all of a row's
  // experts, or one for each.
  void multiply_experts(const Pass& pass, const Routing& routing, const Value& x, const Value& out) const;

  // Appends the cache's numbers for the matrix's chunks, if it is streamed.
  void list_chunks(std::vector<int>& chunks) const;
  const std::shared_ptr<WeightCache>& cache() const { return cache_; }  // null unless it is streamed
  bool can_serve(WeightCache::Access access) const { return !cache_ || access_ == access; }

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int chunk_rows() const { return chunk_rows_; }
  int first_chunk() const { return first_chunk_; }
  // A row's inputs can be prepared in slices of any multiple of this many columns.
  int input_granularity() const;

 private:
  struct RowScale {
    int first;
    float factor;
  };

  struct Rotation {
    int size = 0;  // 0 if the inputs are not rotated
    std::vector<float> signs;
    std::vector<int> order;  // empty if the columns keep their order
  };

  // Rotates and converts columns [first, end) of the row of inputs `x`.
  void prepare_row(const float* x, int first, int end, const InputRow& target) const;
  // Applies `row_scales_` to values of the matrix's rows [first, end), which `out` points to.
  void apply_row_scales(int first, int end, float* out) const;
  PackedMatrix packed_chunk(int index) const;
  // Runs the kernel on strips [first, end), which may span chunks. `output` is the first strip's column of `out`.
  void multiply_strips(int first, int end, const std::byte* inputs, int rows, float* const* out, int output) const;
  ParallelLoop multiply_streamed(const Pass& pass, const Value& inputs, const Value& out,
                                 const FusedOps& epilogue) const;
  LoopCost cost(int64_t strips, int64_t rows) const;

  const Kernels& kernels_;
  const WeightFormat& format_;
  int rows_, columns_, chunk_rows_;
  int blocks_;           // in each strip
  size_t stream_bytes_;  // of each chunk
  std::vector<uint32_t> codebook_;
  std::map<int, RowScale> row_scales_;  // by the end of their rows
  Rotation rotation_;
  Memory memory_;
  std::shared_ptr<WeightCache> cache_;
  WeightCache::Access access_ = WeightCache::kDense;
  int first_chunk_ = 0;
};

}  // namespace forecheck
