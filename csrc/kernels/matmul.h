// Matrix products for any weight format. Tiles divide rows and outputs, never a sum: each output
// adds its blocks in order, so it is the same in a batch of any size.
#pragma once

constexpr int kCacheLine = 64;
constexpr int kPrefetchBytes = 4096;

// A matrix of a format can be converted from values, or repacked from a file's blocks. A file's rows can be decoded.
enum Abilities { kConverted = 1, kRepacked = 2, kDecoded = 4 };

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
  using InMatrix = typename Weights::InMatrix;
  static constexpr int kSegments = Weights::kSegments, kColumns = kSegments * kSegmentColumns;
  // As many blocks as stay in the first cache once unpacked, beside a tile's inputs.
  static constexpr int kChunk = [] {
    if constexpr (Weights::kGainsByUnpacking) return greater((22 << 10) / int(sizeof(typename Weights::Unpacked)), 1);
    return 0;
  }();
  static constexpr int kStreamStep = sizeof(Block) / kSegments / kStreams;  // what a segment takes of each stream

  static Block& block_at(const Packed& packed, int strip, int index) {
    const size_t number = size_t(strip) * packed.blocks + index;
    return reinterpret_cast<Block*>(packed.streams + number % kStreams * packed.stream_bytes)[number / kStreams];
  }

  static void decode(const std::byte* source, int columns, float* out) {
    for (int s = 0; s * kSegmentColumns < columns; s++)
      store(out + s * kSegmentColumns, Weights::decode(source, columns, s));
  }

  static bool convert(const float* values, const Packed& packed, int row) {
    bool finite = true;
    for (int s = 0; s < packed.blocks; s++) {
      const Segment segment = load<Segment>(values + s * kSegmentColumns);
      finite &=
          segment.poison() == 0 && Weights::pack(segment, block_at(packed, row / kStripRows, s), row % kStripRows);
    }
    return finite;
  }

  static bool repack(const std::byte* source, const Packed& packed, int row) {
    bool finite = true;
    for (int b = 0; b < packed.blocks; b++, source += Weights::kSourceBytes)
      finite &= Weights::repack(source, block_at(packed, row / kStripRows, b), row % kStripRows);
    return finite;
  }

  static void unpack(const Packed& packed, int row, float* out) {
    for (int b = 0; b < packed.blocks; b++)
      for (int s = 0; s < kSegments; s++, out += kSegmentColumns)
        Weights::unpack(block_at(packed, row / kStripRows, b), s, row % kStripRows, packed.codebook, out);
  }

  // A large batch unpacks each chunk of a strip once, for all its tiles.
  // That pays only past two tiles, unless the codes come from a codebook.
  static constexpr int kFewestRows = greater(kFewestToUnpack, Weights::kCodebookSize ? 0 : 2 * Weights::kTileRows + 1);
  static bool unpacks(int rows) { return kChunk > 0 && rows >= kFewestRows; }
  static Tiling tiling_of(int rows) { return {rows, unpacks(rows) ? Weights::kUnpackedRows : Weights::kTileRows}; }

  // Inputs are [chunk][tile][block][row of the tile]: the order in which `multiply` reads them.
  template <class Write>
  static void each_input(const InputRow& target, int first, int end, const Write& write) {
    const Tiling tiling = tiling_of(target.rows);
    const int blocks = divide_up(target.columns, kColumns), chunk = unpacks(target.rows) ? kChunk : blocks;
    const int tile = tiling.tile_of(target.row), top = tiling.first_row(tile), width = tiling.width(tile);
    for (int b = first / kColumns, start = b - b % chunk; b * kColumns < end; start += chunk) {
      const int length = lesser(chunk, blocks - start);
      Input* const inputs =
          reinterpret_cast<Input*>(target.inputs) + size_t(start) * target.rows + size_t(top) * length;
      for (; b < start + length && b * kColumns < end; b++) write(b, inputs[(b - start) * width + target.row - top]);
    }
  }

  static void prepare(const float* x, int first, int end, const InputRow& target) {
    each_input(target, first, end, [&](int b, Input& input) {
      Segment segments[kSegments];
      for (int s = 0; s < kSegments; s++) segments[s] = read_segment<F32>(x, target.columns, b * kSegments + s);
      input.write(segments);
    });
  }

  static void place(const std::byte* alone, const InputRow& target) {
    each_input(target, 0, target.columns,
               [=](int b, Input& input) { input = reinterpret_cast<const Input*>(alone)[b]; });
  }

  // One tile's walk along some blocks of a strip, and the memory that it fetches for later.
  struct Sweep {
    Packed weights;
    int strip, start, count;
    const Input* inputs;
    float* const* out;
    int output;
    uintptr_t ahead;  // in the first stream
    int ahead_step;

    // A product calls this for each segment, since a whole block's fetches at once would stall it.
    __attribute__((always_inline)) void fetch(uintptr_t& address) const {
      for (int i = 0; i < ahead_step; i += kCacheLine)
        for (int stream = 0; stream < kStreams; stream++) prefetch(address + i + stream * weights.stream_bytes);
      address += ahead_step;
    }
  };

  // Of a whole strip, as it is packed. Flattened, so that a tile's arrays become registers.
  template <int kRows>
  __attribute__((flatten, noinline)) static void sweep_strip(const Sweep& sweep) {
    Floats totals[kRows][kTileVectors] = {};
    uintptr_t ahead = sweep.ahead;
    for (int b = 0; b < sweep.weights.blocks; b++)
      Weights::accumulate(InMatrix{block_at(sweep.weights, sweep.strip, b), sweep.weights.codebook},
                          sweep.inputs + b * kRows, totals, [&] { sweep.fetch(ahead); });
    for_tile<kRows>([&](int r, int v) { store(sweep.out[r] + sweep.output + v * kLanes, totals[r][v]); });
  }

  template <int kRows, class Unpacked>
  __attribute__((flatten, noinline)) static void sweep_chunk(const Sweep& sweep, const Unpacked* chunk) {
    Floats totals[kRows][kTileVectors] = {};
    if (sweep.start > 0)
      for_tile<kRows>([&](int r, int v) { totals[r][v] = load<Floats>(sweep.out[r] + sweep.output + v * kLanes); });
    uintptr_t ahead = sweep.ahead;
    for (int b = 0; b < sweep.count; b++)
      Weights::accumulate(chunk[b], sweep.inputs + b * kRows, totals, [&] { sweep.fetch(ahead); });
    for_tile<kRows>([&](int r, int v) { store(sweep.out[r] + sweep.output + v * kLanes, totals[r][v]); });
  }

  template <class Unpacked>
  __attribute__((flatten, noinline)) static void unpack_chunk(const Packed& weights, int strip, int start, int count,
                                                              Unpacked* __restrict out) {
    for (int b = 0; b < count; b++) {
      const Block& __restrict block = block_at(weights, strip, start + b);
      out[b].write(InMatrix{block, weights.codebook});
    }
  }

  // Calls `run(rows, sweep)` for each tile. A lone tile fetches a little ahead of itself. Of several, only the first
  // would touch memory. So a few share the fetching of the segments that follow, and memory is read while they compute.
  template <class Run>
  FORECHECK_INLINE void each_tile(const Product& product, const Tiling& tiling, int strip, int start, int count,
                                  const Run& run) {
    const Packed& weights = product.weights;
    const int fetchers = lesser(tiling.count, divide_up(kStreamStep, kCacheLine) + 1);
    const int first_fetcher = unpacks(product.rows) ? 0 : tiling.count - fetchers;
    // One row of whole bytes, or in several streams, waits on memory alone. The hardware's prefetcher then does
    // better with less help.
    const bool only_waits = product.rows == 1 && (kChunk == 0 || kStreams > 1);
    const int lead = tiling.count > 1 ? (unpacks(product.rows) ? kChunk : count) * kSegments * kStreamStep
                                      : sizeof(Block) + (only_waits ? kCacheLine : kPrefetchBytes / kStreams);
    const size_t segment = (size_t(strip) * weights.blocks + start) * kSegments;
    Sweep sweep{weights,
                strip,
                start,
                count,
                reinterpret_cast<const Input*>(product.inputs) + size_t(start) * product.rows,
                product.out,
                product.first_output + (strip - product.first_strip) * kStripRows,
                reinterpret_cast<uintptr_t>(weights.streams) + segment * kStreamStep + lead,
                0};
    for (int tile = 0; tile < tiling.count; tile++) {
      const int rows = tiling.width(tile);
      const bool fetches = tile >= first_fetcher && tile < first_fetcher + fetchers;
      sweep.ahead_step = fetches ? divide_up(kStreamStep, fetchers) : 0;
      run(rows, sweep);
      sweep.inputs += size_t(rows) * count, sweep.out += rows,
          sweep.ahead += size_t(sweep.ahead_step) * count * kSegments;
    }
  }

  static void multiply_unpacked(const Product& product, const Tiling& tiling) {
    constexpr int kRows = Weights::kUnpackedRows;
    static_assert(kFewestToUnpack >= (kRows - 1) * (kRows - 2), "no tile may lack more than one row");
    const int blocks = product.weights.blocks;
    typename Weights::Unpacked chunk[kChunk];
    for (int strip = product.first_strip; strip < product.end_strip; strip++)
      for (int start = 0; start < blocks; start += kChunk) {
        const int count = lesser(kChunk, blocks - start);
        unpack_chunk(product.weights, strip, start, count, chunk);
        each_tile(product, tiling, strip, start, count, [&](int rows, const Sweep& sweep) {
          with_constant<kRows - 1, kRows>(rows, [&](auto constant) { sweep_chunk<constant>(sweep, chunk); });
        });
      }
  }

  static void multiply(const Product& product) {
    const Tiling tiling = tiling_of(product.rows);
    if constexpr (kChunk > 0)
      if (unpacks(product.rows)) return multiply_unpacked(product, tiling);
    for (int strip = product.first_strip; strip < product.end_strip; strip++)
      each_tile(product, tiling, strip, 0, product.weights.blocks, [](int rows, const Sweep& sweep) {
        with_constant<1, Weights::kTileRows>(rows, [&](auto constant) { sweep_strip<constant>(sweep); });
      });
  }

  template <int kAbilities>
  static constexpr Format format(const char* name) {
    Format table = {
        name,  kColumns, Weights::kSourceBytes, sizeof(Input), Weights::kCodebookSize, {}, {}, {}, unpack, prepare,
        place, multiply};
    if constexpr (bool(kAbilities & kDecoded)) table.decode = decode;
    if constexpr (bool(kAbilities & kConverted)) table.convert = convert;
    if constexpr (bool(kAbilities & kRepacked)) table.repack = repack;
    return table;
  }
};
