#include "runtime/matrix.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "runtime/support.h"

namespace forecheck {

constexpr size_t kPage = 4096, kCacheLine = 64;
// A work item has enough multiply-adds to repay claiming it, and few enough that the threads finish together.
constexpr int64_t kMinItemProducts = 1 << 14, kItemsPerThread = 8;
constexpr int64_t kProductsPerCycle = 32;

static const WeightFormat& find_format(const Kernels& kernels, const std::string& name) {
  const WeightFormat* end = kernels.formats + kernels.format_count;
  const WeightFormat* found =
      std::find_if(kernels.formats, end, [&](const WeightFormat& format) { return name == format.name; });
  require(found != end, "no such weights format");
  return *found;
}

size_t Matrix::packed_bytes(const Kernels& kernels, const std::string& format, int rows, int columns) {
  require(rows > 0 && rows <= kMaxSize && columns > 0 && columns <= kMaxSize,
          "a matrix has 1 to 2^24 rows and columns");
  const WeightFormat& layout = find_format(kernels, format);
  return layout.block_bytes * round_up(rows, kernels.strip_rows) * divide_up(columns, layout.block_columns);
}

// Long streams start at different offsets of a page, so that they fall on different sets of the CPU's caches.
static size_t stream_bytes(const Kernels& kernels, const std::string& format, int rows, int columns) {
  const size_t block_bytes = find_format(kernels, format).block_bytes * kernels.strip_rows, streams = kernels.streams;
  const size_t blocks = Matrix::packed_bytes(kernels, format, rows, columns) / block_bytes;
  const size_t bytes = divide_up(blocks, streams) * block_bytes;
  return bytes < 8 * kPage ? round_up(bytes, kCacheLine) : round_up(bytes, kPage) + kPage / streams;
}

Matrix::Matrix(const Kernels& kernels, const std::string& format, int rows, int columns)
    : Matrix(kernels, format, rows, columns, nullptr, round_up(std::min(rows, kMaxSize), kRowPadding),
             WeightCache::kDense) {}

Matrix::Matrix(const Kernels& kernels, const std::string& format, int rows, int columns,
               std::shared_ptr<WeightCache> cache, int chunk_rows, WeightCache::Access access)
    : kernels_(kernels),
      format_(find_format(kernels, format)),
      rows_(rows),
      columns_(columns),
      chunk_rows_(chunk_rows),
      stream_bytes_(stream_bytes(kernels, format, std::min(rows, chunk_rows), columns)),
      codebook_(format_.codebook_size),
      cache_(std::move(cache)),
      access_(access) {
  const size_t block_bytes = format_.block_bytes * kernels.strip_rows, streams = kernels.streams;
  const size_t blocks = packed_bytes(kernels, format, rows, columns) / block_bytes;
  require(chunk_rows <= kMaxSize && chunk_rows % kRowPadding == 0 && (cache_ || chunk_rows >= rows),
          "a chunk has a multiple of 32 rows");
  blocks_ = divide_up(columns, format_.block_columns);
  if (cache_) {
    first_chunk_ = cache_->add_chunks(divide_up(rows, chunk_rows), stream_bytes_ * streams, access);
    return;
  }
  memory_ = Memory(stream_bytes_ * streams);
  for (size_t stream = 0; stream < streams; stream++)
    memory_.asan_limit(stream * stream_bytes_, (blocks + streams - 1 - stream) / streams * block_bytes, stream_bytes_);
}

PackedMatrix Matrix::packed_chunk(int index) const {
  return {cache_ ? cache_->data(first_chunk_ + index) : memory_.data(), stream_bytes_, blocks_, codebook_.data()};
}

void Matrix::list_chunks(std::vector<int>& chunks) const {
  for (int index = 0; cache_ && index * chunk_rows_ < rows_; index++) chunks.push_back(first_chunk_ + index);
}

void Matrix::set_codebook(const std::vector<int64_t>& entries) {
  require(entries.size() == codebook_.size(), "this format's codebook has another size");
  std::copy(entries.begin(), entries.end(), codebook_.begin());
}

void Matrix::scale_rows(int first, int end, float factor) {
  require(first >= (row_scales_.empty() ? 0 : row_scales_.rbegin()->first) && first < end && end <= rows_,
          "scaled rows must lie in the matrix, and ascend");
  row_scales_[end] = {first, factor};
}

void Matrix::apply_row_scales(int first, int end, float* out) const {
  for (auto each = row_scales_.upper_bound(first); each != row_scales_.end() && each->second.first < end; ++each) {
    const auto [start, factor] = each->second;
    for (int row = std::max(first, start), stop = std::min(end, each->first); row < stop; row++)
      out[row - first] *= factor;
  }
}

void Matrix::set_rotation(int size, std::vector<float> signs, std::vector<int> order) {
  require(size > 0 && (size & (size - 1)) == 0 && columns_ % size == 0,
          "a rotation's size is a power of two that divides the columns");
  require(signs.size() == size_t(columns_) && (order.empty() || order.size() == signs.size()) &&
              std::all_of(order.begin(), order.end(), [&](int column) { return column >= 0 && column < columns_; }),
          "a rotation needs a sign for each column, and an input for each or for none");
  rotation_ = {size, std::move(signs), std::move(order)};
}

bool Matrix::fill(int first_row, size_t count, size_t row_bytes, const std::byte* source,
                  const std::string& source_format) {
  const WeightFormat& stored = find_format(kernels_, source_format);
  const bool repacks = &stored == &format_ && stored.repack;
  require(repacks || (format_.convert && stored.decode), "no conversion between these formats");
  require(!stored.repack || columns_ % stored.source_columns == 0, "a source row must be whole blocks");
  require(row_bytes == stored.source_bytes * columns_ / stored.source_columns, "a source row has the wrong length");
  require(first_row >= 0 && first_row <= rows_ && count <= size_t(rows_ - first_row), "the rows do not fit the matrix");
  if (count == 0) return true;
  const int index = first_row / chunk_rows_, start = first_row % chunk_rows_;
  require(!cache_ || (start + int(count) <= chunk_rows_ && cache_->is_being_read(first_chunk_ + index)),
          "the rows must lie in one chunk that is being read");
  const PackedMatrix packed = packed_chunk(index);
  bool finite = true;
  std::vector<float> values(repacks ? 0 : round_up(columns_, kSegmentColumns));
  for (int row = start; row < start + int(count); row++, source += row_bytes) {
    if (!repacks) stored.decode(source, columns_, values.data());
    finite &= repacks ? stored.repack(source, packed, row) : format_.convert(values.data(), packed, row);
  }
  return finite;
}

void Matrix::read_row(int row, float* out) const {
  format_.unpack(packed_chunk(row / chunk_rows_), row % chunk_rows_, out);
  if (!row_scales_.empty()) {
    float factor = 1;
    apply_row_scales(row, row + 1, &factor);
    std::transform(out, out + columns_, out, [=](float value) { return value * factor; });
  }
  if (!rotation_.size) return;
  // The Hadamard transform and the signs are their own inverses.
  const auto& [size, signs, order] = rotation_;
  std::vector<float> restored(round_up(columns_, kRowPadding));
  kernels_.hadamard(out, size, columns_, restored.data());
  for (int i = 0; i < columns_; i++) out[order.empty() ? i : order[i]] = restored[i] * signs[i];
}

void Matrix::embed_streamed(const Pass& pass, const Value& out) const {
  std::map<int, std::vector<int>> rows_by_chunk;
  for (int row = 0; row < pass.count(out); row++)
    rows_by_chunk[first_chunk_ + pass.rows[row].token / chunk_rows_].push_back(row);
  std::vector<int> chunks;
  for (const auto& [chunk, rows] : rows_by_chunk) chunks.push_back(chunk);
  cache_->prefetch(WeightCache::kSparse, chunks);
  cache_->use(chunks, [&](int first, int end) {
    for (int i = first; i < end; i++)
      for (int row : rows_by_chunk[chunks[i]]) read_row(pass.rows[row].token, pass.at(out, row));
  });
}

void Matrix::multiply_strips(int first, int end, const std::byte* inputs, int rows, float* const* out,
                             int output) const {
  const int height = kernels_.strip_rows, each = chunk_rows_ / height;
  for (int index = first / each; index * each < end; index++) {
    const int start = std::max(first, index * each), stop = std::min(end, (index + 1) * each);
    format_.multiply({packed_chunk(index), start - index * each, stop - index * each, inputs, rows, out,
                      output + (start - first) * height});
  }
  for (int row = 0; !row_scales_.empty() && row < rows; row++)
    apply_row_scales(first * height, end * height, out[row] + output);
}

size_t Matrix::input_bytes() const { return format_.input_bytes * blocks_; }

LoopCost Matrix::cost(int64_t strips, int64_t rows) const {
  const int64_t outputs = strips * kernels_.strip_rows;
  return {outputs * columns_ * rows / kProductsPerCycle, outputs * blocks_ * int64_t(format_.block_bytes)};
}

static int units_per_item(int64_t units, int64_t unit_products, int threads) {
  return int(std::max(units / (kItemsPerThread * threads), divide_up(kMinItemProducts, unit_products)));
}

static std::vector<float*> rows_of(const Pass& pass, const Value& value) {
  std::vector<float*> rows(pass.count(value));
  for (size_t row = 0; row < rows.size(); row++) rows[row] = pass.at(value, int(row));
  return rows;
}

static std::byte* bytes_of(const Pass& pass, const Value& value) {
  return reinterpret_cast<std::byte*>(pass.at(value, 0));
}

int Matrix::input_granularity() const {
  return rotation_.order.empty() ? std::max(format_.block_columns, rotation_.size) : columns_;
}

void Matrix::prepare_row(const float* x, int first, int end, const InputRow& target) const {
  const auto& [size, signs, order] = rotation_;
  if (!size) return format_.prepare_inputs(x, first, end, target);
  thread_local std::vector<float> buffer;
  buffer.resize(std::max<size_t>(buffer.size(), round_up(columns_, kRowPadding)));
  float* const rotated = buffer.data();
  for (int i = first; i < end; i++) rotated[i] = x[order.empty() ? i : order[i]] * signs[i];
  kernels_.hadamard(rotated + first, size, end - first, rotated + first);
  format_.prepare_inputs(rotated, first, end, target);
}

void Matrix::prepare_inputs(const RowSlice& slice, const Value& x) const {
  prepare_row(slice.row_start(x), slice.first, slice.first + slice.width,
              {bytes_of(slice.pass, slice.result), columns_, slice.index(), slice.pass.count(x)});
}

ParallelLoop Matrix::multiply(const Pass& pass, const Value& inputs, const Value& out, const FusedOps& epilogue) const {
  if (cache_) return multiply_streamed(pass, inputs, out, epilogue);
  const int rows = pass.count(out), height = kernels_.strip_rows, strips = divide_up(rows_, height);
  // A unit is a strip. With an epilogue, it is the strips that one part reads in each band, such as gate and up.
  const int units = epilogue.parts ? epilogue.parts : strips, unit_strips = epilogue.parts ? kRowPadding / height : 1;
  const LoopCost total = cost(strips, rows);
  const int per_item =
      units_per_item(units, int64_t(strips / units) * height * columns_ * rows, pass.pool.threads_for(total));
  return {divide_up(units, per_item), total, [=, &pass, &epilogue, outputs = rows_of(pass, out)](int item) {
            const int first = item * per_item, end = std::min(units, first + per_item);
            for (int band = 0; band < strips; band += units * unit_strips) {
              const int strip = band + first * unit_strips;
              multiply_strips(strip, band + end * unit_strips, bytes_of(pass, inputs), rows, outputs.data(),
                              strip * height);
            }
            for (int row = 0; epilogue.parts && row < rows; row++)
              epilogue.apply(pass, pass.to_batch_row(out, row), first, end);
          }};
}

ParallelLoop Matrix::multiply_streamed(const Pass& pass, const Value& inputs, const Value& out,
                                       const FusedOps& epilogue) const {
  const int rows = pass.count(out), height = kernels_.strip_rows, each = chunk_rows_ / height;
  const std::vector<float*> outputs = rows_of(pass, out);
  std::vector<int> chunks;
  list_chunks(chunks);
  cache_->use(chunks, [&](int first_chunk, int end_chunk) {
    const int first = first_chunk * each, end = std::min(end_chunk * each, divide_up(rows_, height));
    const LoopCost total = cost(end - first, rows);
    const int per_item = units_per_item(end - first, int64_t(height) * columns_ * rows, pass.pool.threads_for(total));
    pass.pool.for_each(divide_up(end - first, per_item), total, [&](int item, int) {
      const int start = first + item * per_item;
      multiply_strips(start, std::min(end, start + per_item), bytes_of(pass, inputs), rows, outputs.data(),
                      start * height);
    });
  });
  return {epilogue.parts ? rows : 0, {int64_t(rows) * rows_}, [=, &pass, &epilogue](int row) {
            epilogue.apply(pass, pass.to_batch_row(out, row), 0, epilogue.parts);
          }};
}

ParallelLoop Matrix::multiply_listed(const Pass& pass, const Value& inputs, const Value& out) const {
  const int rows = pass.count(out), height = kernels_.strip_rows, strips = divide_up(rows_, height);
  const uint8_t* const flags = pass.shortlists.flags;
  const int blocks = divide_up(rows_, kShortlistBlock), each = kShortlistBlock / height;
  require(pass.shortlists.blocks == size_t(blocks), "a shortlist needs a flag for each block of outputs");
  // A block that any row lists is read once for them all.
  std::vector<uint8_t> is_read(blocks);
  for (int row = 0; row < rows; row++)
    for (int block = 0; block < blocks; block++) is_read[block] |= flags[size_t(row) * blocks + block] != 0;
  const int read = int(std::count(is_read.begin(), is_read.end(), 1));
  const LoopCost total = cost(read * each, rows);
  const int per_item = units_per_item(read, int64_t(kShortlistBlock) * columns_ * rows, pass.pool.threads_for(total));
  std::vector<int> starts{0};  // each item's first block, so that all items read equally many
  for (int block = 0, taken = 0; block < blocks; block++)
    if (((taken += is_read[block]) == per_item) || block == blocks - 1) starts.push_back(block + 1), taken = 0;
  return {int(starts.size()) - 1, total, [=, &pass, outputs = rows_of(pass, out)](int item) {
            for (int first = starts[item], end; first < starts[item + 1]; first = end + 1) {
              for (end = first; end < starts[item + 1] && is_read[end];) end++;
              if (end > first)
                multiply_strips(first * each, std::min(strips, end * each), bytes_of(pass, inputs), rows,
                                outputs.data(), first * kShortlistBlock);
            }
            for (int row = 0; row < rows; row++)
              for (int block = starts[item]; block < starts[item + 1]; block++)
                if (!flags[size_t(row) * blocks + block])
                  std::fill_n(outputs[row] + block * kShortlistBlock, kShortlistBlock, -INFINITY);
          }};
}

void Matrix::multiply_experts(const Pass& pass, const Routing& routing, const Value& x, const Value& out) const {
  const ExpertGroups groups(pass, routing);
  const int count = int(groups.members.size()), height = rows_ / routing.experts, rows = pass.count(x);
  const bool is_shared = x.width == columns_;
  const size_t bytes = input_bytes();
  pass.scratch.reserve(bytes * (size_t(count) + rows));
  std::byte *const inputs = pass.scratch.data(), *const prepared = inputs + bytes * count;
  // An input that all of a row's experts read is quantised only once.
  if (is_shared)
    pass.for_rows(
        x, [&](int row) { prepare_row(pass.at(x, row), 0, columns_, {prepared + bytes * row, columns_, 0, 1}); });
  std::vector<float*> outputs(count);
  pass.pool.for_each(count, {int64_t(count) * columns_ / (is_shared ? 8 : 1)}, [&](int i, int) {
    const auto [row, rank, group] = groups.members[i];
    const auto [expert, first, size] = groups.groups[group];
    const InputRow target{inputs + bytes * first, columns_, i - first, size};
    if (is_shared)
      format_.copy_inputs(prepared + bytes * row, target);
    else
      prepare_row(pass.at(x, row) + rank * (x.width / routing.top_k), 0, columns_, target);
    outputs[i] = pass.at(out, row) + rank * height;
  });
  const int strips = height / kernels_.strip_rows;
  const auto multiply_groups = [&](int first_group, int end_group) {
    const int used = end_group - first_group, members = divide_up(count, int(groups.groups.size()));
    const LoopCost total = cost(used * strips, members);
    const int per_item =
        units_per_item(used * strips, int64_t(kernels_.strip_rows) * columns_ * members, pass.pool.threads_for(total));
    const int parts = divide_up(strips, per_item);
    pass.pool.for_each(used * parts, total, [&](int item, int) {
      const auto [expert, first, size] = groups.groups[first_group + item / parts];
      const int start = item % parts * per_item, end = std::min(strips, start + per_item);
      multiply_strips(expert * strips + start, expert * strips + end, inputs + bytes * first, size,
                      outputs.data() + first, start * kernels_.strip_rows);
    });
  };
  if (!cache_) return multiply_groups(0, int(groups.groups.size()));
  std::vector<int> chunks;
  for (const ExpertGroups::Group& group : groups.groups) chunks.push_back(first_chunk_ + group.expert);
  cache_->use(chunks, multiply_groups);
}

}  // namespace forecheck
