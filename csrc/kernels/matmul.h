// Matrix products for any weight format. Tiles divide rows and outputs, never a sum: each output
// adds its segments in order, so it is the same in a batch of any size.
#pragma once

constexpr int kCacheLine = 64;
constexpr int kPrefetchBytes = 4096;

enum class Filling { converted, repacked, either };

// Splits a batch's rows into the fewest tiles, as evenly as it can.
struct Tiling {
  int count, narrow, wide_count;

  Tiling(int rows, int limit) : count(divide_up(rows, limit)), narrow(rows / count), wide_count(rows % count) {}
  int first_row(int tile) const { return tile * narrow + lesser(tile, wide_count); }
  int width(int tile) const { return narrow + (tile < wide_count); }
  int tile_of(int row) const { return greater(row / (narrow + 1), (row - wide_count) / narrow); }
};

template <class Weights>
struct Matmul {
  using Block = typename Weights::Block;
  using Input = typename Weights::Input;
  static constexpr unsigned kSegments = Weights::kSegments;

  static bool convert(const std::byte* source, Format source_format, int columns, std::byte* strip, int row) {
    bool finite = true;
    for (int s = 0; s < divide_up(columns, kSegmentColumns); s++) {
      const Segment segment = source_format == Format::bf16   ? read_segment<BF16>(source, columns, s)
                              : source_format == Format::f16  ? read_segment<F16>(source, columns, s)
                              : source_format == Format::q8_0 ? Q8_0::decode(source + s * Q8_0::kSourceBytes)
                                                              : read_segment<F32>(source, columns, s);
      finite &= segment.poison() == 0 && Weights::pack(segment, reinterpret_cast<Block*>(strip)[s], row);
    }
    return finite;
  }

  static bool repack(const std::byte* source, int blocks, std::byte* strip, int row) {
    bool finite = true;
    for (int b = 0; b < blocks; b++)
      finite &= Weights::repack(source + b * Weights::kSourceBytes, reinterpret_cast<Block*>(strip)[b], row);
    return finite;
  }

  static void unpack(const std::byte* strip, int row, int segments, float* out) {
    for (int s = 0; s < segments; s++)
      Weights::unpack(reinterpret_cast<const Block*>(strip)[s / kSegments], s % kSegments, row,
                      out + s * kSegmentColumns);
  }

  // Inputs are [tile][segment][row of the tile]: the order in which `multiply` reads them.
  static void prepare(const float* x, int columns, int row, int rows, std::byte* inputs) {
    const Tiling tiling(rows, Weights::kTileRows);
    const int segments = divide_up(columns, kSegmentColumns), tile = tiling.tile_of(row);
    const int first = tiling.first_row(tile);
    Input* input = reinterpret_cast<Input*>(inputs) + size_t(first) * segments + (row - first);
    for (int s = 0; s < segments; s++, input += tiling.width(tile))
      Weights::prepare(read_segment<F32>(x, columns, s), *input);
  }

  // One walk along the strip, and the memory that it fetches for later.
  struct Sweep {
    const Block* weights;
    const Input* inputs;
    int segments, output;
    float* out;
    size_t out_stride;
    uintptr_t ahead;
    int ahead_step;
  };

  // Flattened, so that a tile's arrays become registers.
  template <int kRows>
  __attribute__((flatten, noinline)) static void run_tile(const Sweep& sweep) {
    Floats totals[kRows][kTileVectors] = {};
    uintptr_t ahead = sweep.ahead;
    for (int s = 0; s < sweep.segments; s++, ahead += sweep.ahead_step) {
      for (int i = 0; i < sweep.ahead_step; i += kCacheLine)
        __builtin_prefetch(reinterpret_cast<void*>(ahead + i), 0, 2);
      Weights::template accumulate<kRows>(sweep.weights[s / kSegments], s % kSegments, sweep.output,
                                          sweep.inputs + s * kRows, totals);
    }
    for_tile<kRows>(
        [&](int r, int v) { store(sweep.out + r * sweep.out_stride + sweep.output + v * kLanes, totals[r][v]); });
  }

  template <int kRows = Weights::kTileRows>
  static void run(int rows, const Sweep& sweep) {
    if constexpr (kRows > 1)
      if (rows < kRows) return run<kRows - 1>(rows, sweep);
    run_tile<kRows>(sweep);
  }

  static void multiply(const StripProduct& product) {
    constexpr int kTileOutputs = kTileVectors * kLanes, kSegmentBytes = sizeof(Block) / kSegments;
    const Tiling tiling(product.rows, Weights::kTileRows);
    const int sweeps = tiling.count * (kStripRows / kTileOutputs), step = divide_up(kSegmentBytes, sweeps);
    // Only a strip's first sweep would touch memory. So several sweeps share the fetching of the
    // next strip, and the memory bus stays busy throughout.
    uintptr_t ahead = reinterpret_cast<uintptr_t>(product.weights) +
                      (sweeps == 1 ? kPrefetchBytes : size_t(product.segments) * kSegmentBytes);
    for (int tile = 0; tile < tiling.count; tile++) {
      const size_t first = tiling.first_row(tile);
      for (int output = 0; output < kStripRows; output += kTileOutputs, ahead += size_t(step) * product.segments)
        run(tiling.width(tile),
            {reinterpret_cast<const Block*>(product.weights),
             reinterpret_cast<const Input*>(product.inputs) + first * product.segments, product.segments, output,
             product.out + first * product.out_stride, product.out_stride, ahead, step});
    }
  }

  // `kWays` says how a matrix of this format may be filled.
  template <Filling kWays>
  static constexpr MatrixKernels kernels() {
    MatrixKernels table = {
        kSegments * kSegmentColumns, Weights::kSourceBytes, sizeof(Input), nullptr, nullptr, unpack, prepare, multiply};
    if constexpr (kWays != Filling::repacked) table.convert = convert;
    if constexpr (kWays != Filling::converted) table.repack = repack;
    return table;
  }
};
