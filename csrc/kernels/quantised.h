// Products with any block format. A 32-bit lane holds a group of 4 consecutive columns of one
// output, so no sum crosses lanes. A packed block has the values and the size of those it came from.
#pragma once

// One segment of a strip. Codes of 3 or 5 bits are split into two planes.
template <int kBits>
struct Codes {
  static constexpr int kLow = kBits == 8 ? 8 : kBits >= 4 ? 4 : 2, kHigh = kBits - kLow;
  static constexpr uint32_t kLowMask = kEachByte * ((1u << kLow) - 1), kHighMask = kEachByte * ((1u << kHigh) - 1);

  uint32_t words[kBits][kStripRows];

  template <class Source>
  __attribute__((always_inline)) void write(int row, const Source& codes_from) {
    uint32_t packed[kBits] = {};
    FORECHECK_UNROLL
    for (int group = 0; group < kGroups; group++) {
      const uint32_t codes = codes_from(4 * group);
      packed[group * kLow / 8] |= (codes & kLowMask) << group * kLow % 8;
      if constexpr (kHigh > 0) packed[kLow + group * kHigh / 8] |= (codes >> kLow & kHighMask) << group * kHigh % 8;
    }
    FORECHECK_UNROLL
    for (int word = 0; word < kBits; word++) words[word][row] = packed[word];
  }

  // A group of a row for each lane.
  __attribute__((always_inline)) Words read(int output, int group) const {
    Words codes = load<Words>(words[group * kLow / 8] + output) >> group * kLow % 8 & kLowMask;
    if constexpr (kHigh > 0) {
      const Words high = load<Words>(words[kLow + group * kHigh / 8] + output);
      const int shift = group * kHigh % 8;
      codes |= (shift < kLow ? high << (kLow - shift) : high >> (shift - kLow)) & kHighMask << kLow;
    }
    return codes;
  }
};

// Three words hold four groups of 6-bit codes. The first three groups are the words' low bits. The fourth is an
// exclusive or of the shifted words, whose spare bits are chosen to make it so. That halves the work of two planes.
template <>
struct Codes<6> {
  static constexpr uint32_t kMask = 63 * kEachByte;

  uint32_t words[kGroups / 4][3][kStripRows];

  template <class Word>
  FORECHECK_INLINE Word fourth(Word a, Word b, Word c) {
    return (a >> 2 ^ b >> 4 ^ c >> 6) & kMask;
  }

  template <class Source>
  __attribute__((always_inline)) void write(int row, const Source& codes_from) {
    for (int half = 0; half < 2; half++) {
      const auto group = [&](int i) { return codes_from(16 * half + 4 * i); };
      // Each word's spare bits land on a pair of the fourth group's bits that no other word's do.
      const uint32_t missing = group(3) ^ fourth(group(0), group(1), group(2));
      for (int i = 0; i < 3; i++) words[half][i][row] = group(i) | (missing << (2 + 2 * i) & ~kMask);
    }
  }

  __attribute__((always_inline)) Words read(int output, int group) const {
    const auto word = [&](int i) { return load<Words>(words[group / 4][i] + output); };
    return group % 4 < 3 ? word(group % 4) & kMask : fourth(word(0), word(1), word(2));
  }
};

// A strip's block of a format that stores each weight's code.
template <class Type>
struct CodedBlock {
  static constexpr int kCodebookSize = 0;

  typename Type::Scales scales;
  Codes<Type::kBits> segments[Type::Scales::kSegments];

  bool write(const std::byte* source, int row) {
    for (int s = 0; s < Type::Scales::kSegments; s++)
      segments[s].write(row, [=](int column) { return Type::codes(source, s, column); });
    return scales.write(source, row);
  }

  const Codes<Type::kBits>& codes(int segment, const uint32_t*) const { return segments[segment]; }
};

// A format's 16 levels, for `look_up`.
template <class Type>
struct LevelTable {
  uint8_t bytes[4 * kLanes] = {};

  constexpr LevelTable() {
    for (int i = 0; i < 4 * kLanes; i++) bytes[i] = uint8_t(Type::kLevels[i % 16] + Type::kZero);
  }
};

template <class Type, class StripBlock>
struct Quantised {
  using Block = StripBlock;
  using Scales = typename Type::Scales;
  using Dot = std::conditional_t<kLevelBits<Type> == 8, ByteDot, SmallDot>;
  static constexpr int kTileRows = kLevelBits<Type> == 4   ? kNibbleTileRows
                                   : kLevelBits<Type> == 6 ? kSixBitTileRows
                                                           : kQuantTileRows;
  static constexpr int kUnpackedRows = kLevelBits<Type> == 4 ? kUnpackedNibbleRows : kUnpackedQuantRows;
  static constexpr int kSegments = Scales::kSegments, kSourceBytes = Type::kSourceBytes;
  static constexpr int kPartGroups = kGroups / Scales::kParts;
  // How many groups a partial sum can take without overflow.
  static constexpr int kSteps =
      kCentresPartialSums<Type> ? kPartGroups : lesser(Dot::steps(kLevelBits<Type>), kPartGroups);

  static constexpr int kCodebookSize = Block::kCodebookSize;
  static_assert(sizeof(Block) == kStripRows * kSourceBytes);

  using Input = std::conditional_t<Dot::kByQuads, QuadInput<Type>, PlainInput<Type>>;
  static_assert(Type::kZero == 0 || !Scales::kHasMinimum);

  static bool repack(const std::byte* source, Block& block, int row) { return block.write(source, row); }

  static Segment decode(const std::byte* row, int, int index) { return Type::decode(row + index * kSourceBytes); }

  static bool pack(const Segment& segment, Block& block, int row) {
    int8_t levels[kSegmentColumns];
    uint8_t codes[kSegmentColumns];
    const Half scale = to_f16(splat(Type::quantise(segment, levels)))[0];
    for (int c = 0; c < kSegmentColumns; c++) codes[c] = uint8_t(levels[c] + Type::kZero);
    block.segments[0].write(row, [&](int column) { return load<uint32_t>(codes + column); });
    return block.scales.write(reinterpret_cast<const std::byte*>(&scale), row);
  }

  // Offset by kZero.
  FORECHECK_INLINE Ints levels(const Codes<Type::kBits>& codes, int output, int group) {
    if constexpr (kHasLevels<Type>) {
      constexpr LevelTable<Type> kTable;
      return look_up(load<Ints>(kTable.bytes), Ints(codes.read(output, group)));
    }
    return Ints(codes.read(output, group));
  }

  static void unpack(const Block& block, int segment, int row, const uint32_t* codebook, float* out) {
    const int lane = row % kLanes, output = row - lane;
    const auto& codes = block.codes(segment, codebook);
    for (int group = 0; group < kGroups; group++, out += 4) {
      const uint32_t four = levels(codes, output, group)[lane];
      const float scale = block.scales.scale(output, segment, group / kPartGroups)[lane];
      for (int i = 0; i < 4; i++) out[i] = scale * int8_t((four >> 8 * i) - Type::kZero);
      if constexpr (Scales::kHasMinimum)
        for (int i = 0; i < 4; i++) out[i] += block.scales.minimum(output, segment, group / kPartGroups)[lane];
    }
  }

  static void prepare(const Segment& segment, Input& input) { input.write(segment); }

  // A segment, as a product reads it: straight from its block, or unpacked once for many tiles.
  struct InBlock {
    const Block& block;
    int segment;
    const Codes<Type::kBits>& codes;

    Ints levels(int group, int v) const { return Quantised::levels(codes, v * kLanes, group); }
    Floats scale(int part, int v) const { return block.scales.scale(v * kLanes, segment, part); }
    Floats minimum(int part, int v) const { return block.scales.minimum(v * kLanes, segment, part); }
  };

  struct Unpacked {
    Ints groups[kGroups][kTileVectors];
    Floats factors[(1 + Scales::kHasMinimum) * Scales::kParts][kTileVectors];

    void write(const InBlock& source) {
      for_tile<kGroups>([&](int group, int v) { groups[group][v] = source.levels(group, v); });
      for_tile<Scales::kParts>([&](int part, int v) {
        factors[part][v] = source.scale(part, v);
        if constexpr (Scales::kHasMinimum) factors[Scales::kParts + part][v] = source.minimum(part, v);
      });
    }

    Ints levels(int group, int v) const { return groups[group][v]; }
    Floats scale(int part, int v) const { return factors[part][v]; }
    Floats minimum(int part, int v) const { return factors[Scales::kParts + part][v]; }
  };

  // As many segments as stay in the first cache once unpacked, beside a tile's inputs. Bytes need no unpacking.
  static constexpr int kChunk = Type::kBits == 8 ? 0 : greater((21 << 10) / int(sizeof(Unpacked)) / 8, 1) * 8;

  template <class Use>
  FORECHECK_INLINE void with_segment(const Block& block, int segment, const uint32_t* codebook, const Use& use) {
    use(InBlock{block, segment, block.codes(segment, codebook)});
  }

  // Adds the products of kSteps groups, from `first`.
  template <int kRows, class Source, class Row>
  FORECHECK_INLINE void add_groups(const Source& source, int first, const Row* inputs,
                                   Ints (&sums)[kRows][kTileVectors]) {
    // A short partial sum is finished row by row, so that only one row's take registers.
    constexpr int kHeld = kSteps <= 2 ? kSteps : 1;
    using Partial = decltype(Dot::begin(Ints{}));
    Partial partial[kRows][kTileVectors];
    const auto begin = [&](int r, int v) {
      return kCentresPartialSums<Type> ? Partial(splat(inputs[r].starts[first / kSteps])) : Dot::begin(sums[r][v]);
    };
    FORECHECK_UNROLL
    for (int step = 0; step < kSteps; step += kHeld) {
      Ints weights[kHeld][kTileVectors];
      for_tile<kHeld>([&](int i, int v) { weights[i][v] = source.levels(first + step + i, v); });
      for_tile<kRows, 1>([&](int r, int) {
        for_tile<kHeld>([&](int i, int v) {
          const Ints four = splat(load<int32_t>(inputs[r].levels + 4 * (first + step + i)));
          partial[r][v] = Dot::add(step + i ? partial[r][v] : begin(r, v), weights[i][v], four);
        });
        if (step + kHeld < kSteps) return;
        for_tile<1>([&](int, int v) {
          if constexpr (Dot::kByQuads)
            sums[r][v] = Dot::end(sums[r][v], partial[r][v], splat(inputs[r].multiples[first / kSteps]));
          else
            sums[r][v] = Dot::end(sums[r][v], partial[r][v]);
        });
      });
    }
  }

  template <int kRows, class Source, class Row>
  FORECHECK_INLINE void add_part(const Source& source, int part, const Row* inputs,
                                 const Ints (&sums)[kRows][kTileVectors], Floats (&totals)[kRows][kTileVectors]) {
    Floats scales[kTileVectors], minima[kTileVectors];
    for_tile<1>([&](int, int v) {
      scales[v] = source.scale(part, v);
      if constexpr (Scales::kHasMinimum) minima[v] = source.minimum(part, v);
    });
    for_tile<kRows>([&](int r, int v) {
      totals[r][v] = fused(to_floats(sums[r][v]), scales[v] * inputs[r].scale, totals[r][v]);
      if constexpr (Scales::kHasMinimum) totals[r][v] = fused(minima[v], splat(inputs[r].sums[part]), totals[r][v]);
    });
  }

  template <int kRows, class Source, class Row>
  FORECHECK_INLINE void accumulate(const Source& source, const Row* inputs, Floats (&totals)[kRows][kTileVectors]) {
    FORECHECK_UNROLL
    for (int part = 0; part < Scales::kParts; part++) {
      Ints sums[kRows][kTileVectors];
      constexpr bool kHasStart = Type::kZero && !kCentresPartialSums<Type>;
      for_tile<kRows>([&](int r, int v) { sums[r][v] = kHasStart ? splat(inputs[r].starts[part]) : Ints{}; });
      FORECHECK_UNROLL
      for (int group = 0; group < kPartGroups; group += kSteps)
        add_groups(source, part * kPartGroups + group, inputs, sums);
      add_part(source, part, inputs, sums, totals);
    }
  }
};
