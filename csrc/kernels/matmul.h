// Matrix products for any weight format. Tiles divide rows and outputs, never a sum: each output
// adds its blocks in order, so it is the same in a batch of any size.
#pragma once

constexpr int kCacheLine = 64;
constexpr int kPrefetchBytes = 4096;

// Splits a batch's rows into the fewest tiles, as evenly as it can.
struct Tiling {
  int count, narrow, wide_count;

  Tiling(int rows, int limit) : count(divide_up(rows, limit)), narrow(rows / count), wide_count(rows % count) {}
  int first_row(int tile) const { return tile * narrow + lesser(tile, wide_count); }
  int width(int tile) const { return narrow + (tile < wide_count); }
  int tile_of(int row) const { return greater(row / (narrow + 1), (row - wide_count) / narrow); }
};

// Reads block `index` of a row of `columns` values, with zeros past its end.
template <class Type>
FORECHECK_INLINE Segment read_segment(const void* row, int columns, int index) {
  constexpr size_t kSize = sizeof(typename Type::Element);
  const std::byte* source = static_cast<const std::byte*>(row) + index * kBlockColumns * kSize;
  std::byte padded[kBlockColumns * kSize];
  if (const int left = columns - index * kBlockColumns; left < kBlockColumns) {
    __builtin_memset(padded, 0, sizeof padded);
    __builtin_memcpy(padded, source, left * kSize);
    source = padded;
  }
  Segment segment;
  for (int v = 0; v < kBlockVectors; v++) segment.vectors[v] = Type::read(source + v * kLanes * kSize);
  return segment;
}

template <class Weights>
struct Matmul {
  using Block = typename Weights::Block;
  using Input = typename Weights::Input;

  static bool pack(const std::byte* source, Format source_format, int columns, std::byte* strip, int row) {
    bool finite = true;
    for (int b = 0; b < divide_up(columns, kBlockColumns); b++) {
      const Segment segment = source_format == Format::bf16  ? read_segment<BF16>(source, columns, b)
                              : source_format == Format::f16 ? read_segment<F16>(source, columns, b)
                                                             : read_segment<F32>(source, columns, b);
      finite &= segment.poison() == 0 && Weights::pack(segment, reinterpret_cast<Block*>(strip)[b], row);
    }
    return finite;
  }

  static void unpack(const std::byte* strip, int row, int blocks, float* out) {
    for (int b = 0; b < blocks; b++)
      Weights::unpack(reinterpret_cast<const Block*>(strip)[b], row, out + b * kBlockColumns);
  }

  // Inputs are [tile][block][row of the tile]: the order in which `multiply` reads them.
  static void prepare(const float* x, int columns, int row, int rows, std::byte* inputs) {
    const Tiling tiling(rows, Weights::kTileRows);
    const int blocks = divide_up(columns, kBlockColumns), tile = tiling.tile_of(row), first = tiling.first_row(tile);
    Input* input = reinterpret_cast<Input*>(inputs) + size_t(first) * blocks + (row - first);
    for (int b = 0; b < blocks; b++, input += tiling.width(tile))
      Weights::prepare(read_segment<F32>(x, columns, b), *input);
  }

  // One walk along the strip, and the memory that it fetches for later.
  struct Sweep {
    const Block* weights;
    const Input* inputs;
    int blocks, output;
    float* out;
    size_t out_stride;
    uintptr_t ahead;
    int ahead_step;
  };

  template <int kRows>
  static void run(int rows, const Sweep& sweep) {
    if constexpr (kRows > 1)
      if (rows < kRows) return run<kRows - 1>(rows, sweep);
    Floats totals[kRows][kTileVectors] = {};
    uintptr_t ahead = sweep.ahead;
    for (int b = 0; b < sweep.blocks; b++, ahead += sweep.ahead_step) {
      for (int i = 0; i < sweep.ahead_step; i += kCacheLine)
        __builtin_prefetch(reinterpret_cast<void*>(ahead + i), 0, 2);
      Weights::template accumulate<kRows>(sweep.weights[b], sweep.output, sweep.inputs + b * kRows, totals);
    }
    FORECHECK_UNROLL
    for (int r = 0; r < kRows; r++)
      for (int v = 0; v < kTileVectors; v++)
        store(sweep.out + r * sweep.out_stride + sweep.output + v * kLanes, totals[r][v]);
  }

  static void multiply(const StripProduct& product) {
    constexpr int kTileOutputs = kTileVectors * kLanes;
    const Tiling tiling(product.rows, Weights::kTileRows);
    const int sweeps = tiling.count * (kStripRows / kTileOutputs), step = divide_up(sizeof(Block), sweeps);
    // Only a strip's first sweep would touch memory. So several sweeps share the fetching of the
    // next strip, and the memory bus stays busy throughout.
    uintptr_t ahead =
        reinterpret_cast<uintptr_t>(product.weights) + (sweeps == 1 ? kPrefetchBytes : product.blocks * sizeof(Block));
    for (int tile = 0; tile < tiling.count; tile++) {
      const size_t first = tiling.first_row(tile);
      for (int output = 0; output < kStripRows; output += kTileOutputs, ahead += size_t(step) * product.blocks)
        run<Weights::kTileRows>(
            tiling.width(tile),
            {reinterpret_cast<const Block*>(product.weights),
             reinterpret_cast<const Input*>(product.inputs) + first * product.blocks, product.blocks, output,
             product.out + first * product.out_stride, product.out_stride, ahead, step});
    }
  }

  static constexpr MatrixKernels kKernels = {sizeof(Block), sizeof(Input), pack, unpack, prepare, multiply};
};
