// GGUF's block formats. A block has kSourceBytes bytes, and a code of kBits bits for each weight. The weight's level,
// the integer that gets scaled, is `code - kZeroPoint`, or `kLevels[code]` in a format with such a table. `codes` reads
// the 4 codes from `column` on in one `segment` of a GGUF block, and returns one in each byte.
#pragma once

template <class Type, class = void>
constexpr bool kHasLevelTable = false;
template <class Type>
constexpr bool kHasLevelTable<Type, std::void_t<decltype(Type::kLevels)>> = true;

// The bits of a weight as the dot product takes it, after any table look-up.
template <class Type>
constexpr int kLevelBits = [] {
  if constexpr (kHasLevelTable<Type>)
    return Type::kLevelBits;
  else
    return Type::kBits;
}();

// The largest weight that the dot product takes, with the zero point added.
template <class Type>
constexpr int kMaxLevel = [] {
  if constexpr (kHasLevelTable<Type>) {
    int largest = 0;
    for (int level : Type::kLevels) largest = max_of(largest, level + Type::kZeroPoint);
    return largest;
  } else {
    return (1 << Type::kBits) - 1;
  }
}();

// Reads `kBits` bits from each of four bytes, starting at bit `shift`.
template <int kBits>
FORECHECK_INLINE uint32_t bit_field(const std::byte* source, int shift) {
  return load<uint32_t>(source) >> shift & kEachByte * ((1u << kBits) - 1);
}

// Reads 16 bytes that hold columns 0 to 15 in their low nibbles, and 16 to 31 in their high ones.
FORECHECK_INLINE uint32_t folded_nibbles(const std::byte* source, int column) {
  return bit_field<4>(source + column % 16, column / 16 * 4);
}

// Reads words that have one bit for each column. The multiplication moves bit i to byte i.
FORECHECK_INLINE uint32_t four_bits(const std::byte* source, int column) {
  return (load<uint32_t>(source + column / 32 * 4) >> column % 32 & 15) * 0x00204081 & kEachByte;
}

// Reads a word with each column's fifth bit, followed by the nibbles.
FORECHECK_INLINE uint32_t five_bit_codes(const std::byte* source, int column) {
  return folded_nibbles(source + 4, column) | four_bits(source, column) << 4;
}

// Reads 4-bit codes where two segments share 32 bytes.
FORECHECK_INLINE uint32_t paired_nibbles(const std::byte* source, int segment, int column) {
  return bit_field<4>(source + segment / 2 * 32 + column, segment % 2 * 4);
}

struct Q8_0 {
  static constexpr int kBits = 8, kZeroPoint = Dot8Bit::kZeroPoint, kSourceBytes = 34;
  using Scales = HalfScale;

  static uint32_t codes(const std::byte* source, int, int column) {
    return load<uint32_t>(source + 2 + column) ^ kZeroPoint * kEachByte;
  }

  FORECHECK_INLINE float quantise(const Segment& segment, int8_t* levels) {
    const float scale = segment.abs_max() / 127;
    quantise_q8_0(segment, scale, levels);
    return scale;
  }

  FORECHECK_INLINE Segment decode(const std::byte* source) {
    const float scale = from_f16(load<Half>(source) + Halves{})[0];
    float values[kSegmentColumns];
    for (int c = 0; c < kSegmentColumns; c++) values[c] = scale * int8_t(source[2 + c]);
    return load<Segment>(values);
  }
};

// GGUF's rule for Q4_0 and Q5_0: the first value of the largest magnitude becomes level -kZeroPoint.
template <int kZeroPoint>
FORECHECK_INLINE float quantise_symmetric(const Segment& segment, int8_t* levels) {
  const float largest = segment.abs_max();
  Ints columns = splat(kSegmentColumns - 1);
  for (int v = kSegmentVectors - 1; v >= 0; v--)
    columns = magnitude(segment.vectors[v]) == largest ? lane_indices() + v * kLanes : columns;
  const int first = reduce(columns, [](Ints a, Ints b) { return min_of(a, b); });
  const float scale = segment.vectors[first / kLanes][first % kLanes] / -kZeroPoint, inverse = inverse_or_zero(scale);
  for (int v = 0; v < kSegmentVectors; v++) {
    const Ints codes = truncate(segment.vectors[v] * inverse + (kZeroPoint + 0.5f));
    store_bytes(levels + v * kLanes, min_of(codes, splat(2 * kZeroPoint - 1)) - kZeroPoint);
  }
  return scale;
}

struct Q4_0 {
  static constexpr int kBits = 4, kZeroPoint = 8, kSourceBytes = 18;
  using Scales = HalfScale;

  static uint32_t codes(const std::byte* source, int, int column) { return folded_nibbles(source + 2, column); }
  FORECHECK_INLINE float quantise(const Segment& segment, int8_t* levels) {
    return quantise_symmetric<kZeroPoint>(segment, levels);
  }
};

struct Q4_1 {
  static constexpr int kBits = 4, kZeroPoint = 0, kSourceBytes = 20;
  using Scales = HalfScaleAndMinimum;

  static uint32_t codes(const std::byte* source, int, int column) { return folded_nibbles(source + 4, column); }
};

struct Q5_0 {
  static constexpr int kBits = 5, kZeroPoint = 16, kSourceBytes = 22;
  using Scales = HalfScale;

  static uint32_t codes(const std::byte* source, int, int column) { return five_bit_codes(source + 2, column); }
  FORECHECK_INLINE float quantise(const Segment& segment, int8_t* levels) {
    return quantise_symmetric<kZeroPoint>(segment, levels);
  }
};

struct Q5_1 {
  static constexpr int kBits = 5, kZeroPoint = 0, kSourceBytes = 24;
  using Scales = HalfScaleAndMinimum;

  static uint32_t codes(const std::byte* source, int, int column) { return five_bit_codes(source + 4, column); }
};

struct Q4_K {
  static constexpr int kBits = 4, kZeroPoint = 0, kSourceBytes = 144;
  using Scales = KQuantScales<Q4KScaleLayout>;

  static uint32_t codes(const std::byte* source, int segment, int column) {
    return paired_nibbles(source + 16, segment, column);
  }
};

struct Q5_K {
  static constexpr int kBits = 5, kZeroPoint = 0, kSourceBytes = 176;
  using Scales = KQuantScales<Q4KScaleLayout>;

  static uint32_t codes(const std::byte* source, int segment, int column) {
    return paired_nibbles(source + 48, segment, column) | bit_field<1>(source + 16 + column, segment) << 4;
  }
};

struct Q6_K {
  static constexpr int kBits = 6, kZeroPoint = 32, kSourceBytes = 210;
  using Scales = KQuantScales<Q6KScaleLayout>;

  // Four segments share 64 bytes of nibbles and 32 of bit pairs.
  static uint32_t codes(const std::byte* source, int segment, int column) {
    const int half = segment / 4, quarter = segment % 4;
    return bit_field<4>(source + half * 64 + quarter % 2 * 32 + column, quarter / 2 * 4) |
           bit_field<2>(source + 128 + half * 32 + column, quarter * 2) << 4;
  }
};

// Reads 2-bit codes where four segments share 32 bytes.
FORECHECK_INLINE uint32_t bit_pairs(const std::byte* source, int segment, int column) {
  return bit_field<2>(source + segment / 4 * 32 + column, segment % 4 * 2);
}

struct Q2_K {
  static constexpr int kBits = 2, kZeroPoint = 0, kSourceBytes = 84;
  using Scales = KQuantScales<Q2KScaleLayout>;

  static uint32_t codes(const std::byte* source, int segment, int column) {
    return bit_pairs(source + 16, segment, column);
  }
};

struct Q3_K {
  static constexpr int kBits = 3, kZeroPoint = 4, kSourceBytes = 110;
  using Scales = KQuantScales<Q3KScaleLayout>;

  static uint32_t codes(const std::byte* source, int segment, int column) {
    return bit_pairs(source + 32, segment, column) | bit_field<1>(source + column, segment) << 2;
  }
};

struct MXFP4 {
  static constexpr int kBits = 4, kLevelBits = 5, kZeroPoint = 12, kSourceBytes = 17;
  static constexpr int kLevels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  using Scales = E8M0Scale;

  static uint32_t codes(const std::byte* source, int, int column) { return folded_nibbles(source + 1, column); }
};

struct NVFP4 : MXFP4 {
  static constexpr int kSourceBytes = 36;
  using Scales = E4M3Scales;

  // Each part has 8 bytes, with its first 8 columns in their low nibbles.
  static uint32_t codes(const std::byte* source, int segment, int column) {
    return bit_field<4>(source + 4 + 16 * segment + column / 16 * 8 + column % 8, column / 8 % 2 * 4);
  }
};

struct IQ4_NL {
  static constexpr int kBits = 4, kLevelBits = 8, kZeroPoint = Dot8Bit::kZeroPoint, kSourceBytes = 18;
  static constexpr int kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  using Scales = HalfScale;

  static uint32_t codes(const std::byte* source, int, int column) { return folded_nibbles(source + 2, column); }
};

struct IQ4_XS : IQ4_NL {
  static constexpr int kSourceBytes = 136;
  using Scales = IQ4XSScales;

  static uint32_t codes(const std::byte* source, int segment, int column) {
    return folded_nibbles(source + 8 + 16 * segment, column);
  }
};
