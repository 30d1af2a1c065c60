// The weight formats. Each says how a block of kStripRows x kBlockColumns weights is packed, what
// it wants of an input row, and how one block adds to a tile of outputs.
#pragma once

constexpr int kBlockVectors = kBlockColumns / kLanes;
// Output vectors in a tile: one broadcast input serves them all.
constexpr int kTileVectors = 2;

// One row's share of a block.
struct Segment {
  Floats vectors[kBlockVectors];

  float largest_magnitude() const {
    Floats largest = magnitude(vectors[0]);
    for (int v = 1; v < kBlockVectors; v++) largest = greater(largest, magnitude(vectors[v]));
    return largest_lane(largest);
  }

  // Zero if all values are finite, and NaN otherwise.
  float poison() const {
    Floats zeros = {};
    for (Floats v : vectors) zeros += v * 0.f;
    return lane_sum(zeros);
  }
};

FORECHECK_INLINE float inverse_or_zero(float scale) { return __builtin_fabsf(scale) >= 0x1p-126f ? 1 / scale : 0; }

// GGUF's Q8_0 rule, which the inputs of a quantised product follow too. Returns the values' sum.
FORECHECK_INLINE int32_t quantise_bytes(const Segment& segment, float scale, int8_t* out) {
  const float inverse = inverse_or_zero(scale);
  Words sum = {};  // unsigned and cut to 16 bits, so that the levels of a NaN overflow nothing
  for (int v = 0; v < kBlockVectors; v++) {
    const Ints levels = round_away(segment.vectors[v] * inverse);
    store_bytes(out + v * kLanes, levels);
    sum += Words(levels);
  }
  return int16_t(lane_sum(sum));
}

// A lane holds 4 consecutive columns of one output, so a product needs no sum across lanes.
// `Codes` says how levels are chosen and how many columns share a byte.
template <class Codes>
struct Quantised {
  using Dot = typename Codes::Dot;
  static constexpr int kTileRows = kQuantTileRows;
  static constexpr int kGroups = kBlockColumns / 4;
  static constexpr int kPerByte = 8 / Codes::kBits;
  static constexpr uint32_t kMask = 0x01010101u * ((1u << Codes::kBits) - 1);

  struct Block {
    Half scales[kStripRows];
    uint32_t codes[kGroups / kPerByte][kStripRows];
  };

  struct Input {
    int8_t levels[kBlockColumns];
    float scale;
    int32_t start;
  };

  static bool pack(const Segment& segment, Block& block, int row) {
    int8_t levels[kBlockColumns];
    uint8_t codes[kBlockColumns];
    block.scales[row] = to_f16(splat(Codes::quantise(segment, levels)))[0];
    for (int c = 0; c < kBlockColumns; c++) codes[c] = uint8_t(levels[c] + Dot::kStoredOffset);
    for (int word = 0; word < kGroups / kPerByte; word++) {
      uint32_t bits = 0;
      for (int part = 0; part < kPerByte; part++)
        bits |= load<uint32_t>(codes + 4 * (word * kPerByte + part)) << part * Codes::kBits;
      block.codes[word][row] = bits;
    }
    return (block.scales[row] & 0x7c00) != 0x7c00;
  }

  static void unpack(const Block& block, int row, float* out) {
    const float scale = from_f16(block.scales[row] + Halves{})[0];
    for (int c = 0; c < kBlockColumns; c++) {
      const int group = c / 4;
      const uint32_t bits = block.codes[group / kPerByte][row] >> group % kPerByte * Codes::kBits & kMask;
      out[c] = scale * int8_t((bits >> c % 4 * 8) - Dot::kStoredOffset);
    }
  }

  static void prepare(const Segment& segment, Input& input) {
    // A NaN must reach the logits, where it is reported, rather than be rounded away here.
    input.scale = segment.largest_magnitude() / 127 + segment.poison();
    input.start = Dot::start(quantise_bytes(segment, input.scale, input.levels));
  }

  template <int kRows>
  FORECHECK_INLINE void accumulate(const Block& block, int output, const Input* inputs,
                                   Floats (&totals)[kRows][kTileVectors]) {
    Ints sums[kRows][kTileVectors];
    FORECHECK_UNROLL
    for (int r = 0; r < kRows; r++)
      for (Ints& sum : sums[r]) sum = Dot::kStoredOffset ? splat(inputs[r].start) : Ints{};
    FORECHECK_UNROLL
    for (int group = 0; group < kGroups; group++) {
      Ints weights[kTileVectors];
      for (int v = 0; v < kTileVectors; v++) {
        const Words bits = load<Words>(&block.codes[group / kPerByte][output + v * kLanes]);
        weights[v] = Ints(bits >> group % kPerByte * Codes::kBits & kMask);
      }
      FORECHECK_UNROLL
      for (int r = 0; r < kRows; r++) {
        const Ints levels = splat(load<int32_t>(inputs[r].levels + 4 * group));
        for (int v = 0; v < kTileVectors; v++) sums[r][v] = Dot::add(sums[r][v], weights[v], levels);
      }
    }
    FORECHECK_UNROLL
    for (int v = 0; v < kTileVectors; v++) {
      const Floats scales = F16::read(block.scales + output + v * kLanes);
      FORECHECK_UNROLL
      for (int r = 0; r < kRows; r++)
        totals[r][v] = fused(to_floats(Dot::finish(sums[r][v])), scales * inputs[r].scale, totals[r][v]);
    }
  }
};

struct Q8Codes {
  using Dot = ByteDot;
  static constexpr int kBits = 8;

  FORECHECK_INLINE float quantise(const Segment& segment, int8_t* levels) {
    const float scale = segment.largest_magnitude() / 127;
    quantise_bytes(segment, scale, levels);
    return scale;
  }
};

struct Q4Codes {
  using Dot = NibbleDot;
  static constexpr int kBits = 4;

  // GGUF's Q4_0 rule: the first value of the largest magnitude becomes level -8.
  FORECHECK_INLINE float quantise(const Segment& segment, int8_t* levels) {
    const float largest = segment.largest_magnitude();
    Ints columns = splat(kBlockColumns - 1);
    for (int v = kBlockVectors - 1; v >= 0; v--)
      columns = magnitude(segment.vectors[v]) == largest ? lane_numbers() + v * kLanes : columns;
    const int first = reduce(columns, [](Ints a, Ints b) { return lesser(a, b); });
    const float scale = segment.vectors[first / kLanes][first % kLanes] / -8, inverse = inverse_or_zero(scale);
    for (int v = 0; v < kBlockVectors; v++)
      store_bytes(levels + v * kLanes, lesser(truncate(segment.vectors[v] * inverse + 8.5f), splat(15)) - 8);
    return scale;
  }
};

// A vector holds one column of consecutive outputs.
template <class Type>
struct Unquantised {
  using Element = typename Type::Element;
  static constexpr int kTileRows = kFloatTileRows;

  struct Block {
    Element values[kBlockColumns][kStripRows];
  };

  struct Input {
    float values[kBlockColumns];
  };

  static bool pack(const Segment& segment, Block& block, int row) {
    Element values[kBlockColumns];
    Segment stored;
    for (int v = 0; v < kBlockVectors; v++) {
      Type::write(values + v * kLanes, segment.vectors[v]);
      stored.vectors[v] = Type::read(values + v * kLanes);
    }
    for (int c = 0; c < kBlockColumns; c++) block.values[c][row] = values[c];
    return stored.poison() == 0;
  }

  static void unpack(const Block& block, int row, float* out) {
    Element values[kBlockColumns];
    for (int c = 0; c < kBlockColumns; c++) values[c] = block.values[c][row];
    for (int c = 0; c < kBlockColumns; c += kLanes) store(out + c, Type::read(values + c));
  }

  static void prepare(const Segment& segment, Input& input) { store(input.values, segment); }

  template <int kRows>
  FORECHECK_INLINE void accumulate(const Block& block, int output, const Input* inputs,
                                   Floats (&totals)[kRows][kTileVectors]) {
    _Pragma("GCC unroll 4") for (int c = 0; c < kBlockColumns; c++) {
      Floats weights[kTileVectors];
      for (int v = 0; v < kTileVectors; v++) weights[v] = Type::read(&block.values[c][output + v * kLanes]);
      FORECHECK_UNROLL
      for (int r = 0; r < kRows; r++)
        for (int v = 0; v < kTileVectors; v++)
          totals[r][v] = fused(weights[v], splat(inputs[r].values[c]), totals[r][v]);
    }
  }
};
