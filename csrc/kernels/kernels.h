// What the runtime may ask of an instruction set. Plain data only: this header is compiled with
// every set's flags, so an inline function here could reach a CPU that cannot run it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace forecheck {

// A matrix is stored as strips of outputs, and a strip as blocks of one or more segments of
// kSegmentColumns inputs.
constexpr int kSegmentColumns = 32;
// The cache is stored as pages of kPageSlots tokens.
constexpr int kPageSlots = 64;
// Every row of floats has room up to a multiple of this, so kernels need no scalar tail.
constexpr int kRowPadding = 32;
// Attention divides a history into spans of this many positions, however many threads there are.
constexpr int kSpanPositions = 256;
// No kernel takes more queries at once.
constexpr int kMaxQueries = 6;

using Half = uint16_t;

// The blocks of all the strips, dealt in turn to some streams that lie far apart. A core reads
// several streams faster than one, since its prefetcher runs ahead on each.
struct Packed {
  std::byte* streams;
  size_t stream_bytes;
  int blocks;  // in a strip
  const uint32_t* codebook;
};

// One row of a product's inputs.
struct InputRow {
  std::byte* inputs;  // of the whole batch
  int columns, row, rows;
};

// Some strips of weights against all the rows of a batch.
struct Product {
  Packed weights;
  int first_strip, end_strip;
  const std::byte* inputs;  // what `prepare` wrote
  int rows;
  float* const* out;  // [rows][outputs]
  int first_output;   // that of the first strip
};

// A weight format. `table.h` lists them.
struct Format {
  const char* name;
  int block_columns;
  size_t block_bytes;  // of one row, in a file and in a strip alike
  size_t input_bytes;  // of one row's block
  int codebook_size;   // 0 unless its blocks hold indices. See `codebooks.h`
  // A format may lack any of the next three. This gives the values of one row of a file, and zeros in the padding.
  void (*decode)(const std::byte* source, int columns, float* out);
  // These write one row: from such values, and from the format's own blocks. False if one is not finite once stored.
  bool (*convert)(const float* values, const Packed&, int row);
  bool (*repack)(const std::byte* source, const Packed&, int row);
  void (*unpack)(const Packed&, int row, float* out);
  // Converts columns [first, end) of a row into the layout that `multiply` reads. `first` begins a block.
  void (*prepare)(const float* x, int first, int end, const InputRow&);
  // Does the same for a whole row, from what `prepare` made of it alone.
  void (*place)(const std::byte* alone, const InputRow&);
  void (*multiply)(const Product&);
};

// One key-value head of one layer. In a page it is keys [padded_dim, kPageSlots], then values
// [kPageSlots, padded_dim], so that neither product needs a sum across lanes. Those of 8 bits are followed by
// their scales: floats [2, kPageSlots].
struct CachedHead {
  std::byte* const* pages;
  size_t offset;
  int dim;
  int padded_dim;
};

// What a query finds in one span. It is followed by the weighted sum of the values: floats [padded_dim].
struct alignas(64) Partial {
  float top;  // the best score, whose weight is 1
  float sum;  // of the weights
};

// A query's history is slots [0, trunk) and then those of its branch, which ascend. It sees the
// positions from `first` on.
struct Query {
  const float* vector;  // [dim]
  int trunk;
  const int* branch;
  int branch_length;
  int first;
  Partial* partial;
};

// A format of keys and values. `table.h` lists them.
struct CacheFormat {
  const char* name;
  int element_bytes;
  bool has_scales;
  void (*store)(const CachedHead&, int slot, const float* key, const float* value);
  void (*move)(const CachedHead&, int from, int to);
  // Each query must see some of the span.
  void (*attend)(const CachedHead&, const Query*, int count, int span, float scale);
};

// What one row tells one head of a delta net, and what it asks.
struct DeltaStep {
  const float* key;    // [key_dim]
  const float* value;  // [value_dim], padded
  float decay, strength;
  const float* query;  // [key_dim]
  float* out;          // [value_dim], or null
};

struct Kernels {
  const char* name;
  int strip_rows, streams;
  const Format* formats;
  int format_count;
  CacheFormat cache_formats[2];
  void (*add)(const float* a, const float* b, int width, float* out);
  void (*multiply)(const float* a, const float* b, int width, float* out);
  // These two add to `out`.
  void (*add_product)(const float* a, const float* b, int width, float* out);
  void (*add_scaled)(const float* x, float factor, int width, float* out);
  void (*affine)(const float* x, const float* scale, const float* shift, int width, float* out);
  void (*centre)(const float* x, int width, float* out);
  void (*rms_norm)(const float* x, const float* weight, float epsilon, int width, float* out);
  void (*gelu)(const float* x, int width, float* out);
  void (*silu)(const float* x, int width, float* out);
  void (*sigmoid)(const float* x, int width, float* out);
  void (*soft_cap)(const float* x, float cap, int width, float* out);
  void (*silu_gate)(const float* gate, const float* up, int width, float* out);
  void (*gelu_gate)(const float* gate, const float* up, int width, float* out);
  void (*clamped_gate)(const float* gate, const float* up, float alpha, float limit, int width, float* out);
  // Turns the first `dim` elements of each head: i with i + dim / 2. `angles` is cosines [dim / 2], then sines.
  void (*rotate)(const float* x, const float* angles, int dim, int head_dim, int width, float* out);
  // An orthogonal transform of each run of `size` columns, which is a power of two.
  void (*hadamard)(const float* x, int size, int width, float* out);
  // Joins a query's spans, which lie `stride` bytes apart, and spoils them. A `sink` is a logit that takes its share of
  // the attention, and has no value. It writes no padding.
  void (*merge)(Partial* first, size_t stride, int spans, float scale, float sink, int dim, float* out);
  // `state` is [segments of value_dim, key_dim, kSegmentColumns]. With `scratch` for one segment, it is left as it was.
  void (*delta_steps)(const DeltaStep*, int count, int key_dim, int value_dim, float* state, float* scratch);
  float (*largest)(const float* x, int size);
  // Lists the places of the values that reach `floor`, and returns their count. `ids` is [size].
  int (*at_least)(const float* x, int size, float floor, int32_t* ids);
  // Of (x - best) * factor.
  double (*sum_exp)(const float* x, int size, float best, float factor);
};

}  // namespace forecheck
