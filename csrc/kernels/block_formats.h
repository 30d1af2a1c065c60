// GGUF's block formats. Each has kBits-bit codes, of which kZero stands for level 0, in blocks of
// kSourceBytes. `codes` reads a stored block's 4 codes from `column` of `segment`, one in each byte.
// A format with `kLevels` has codes that stand for those levels, which it offsets by kZero.
#pragma once

template <class Type, class = void>
constexpr bool kHasLevels = false;
template <class Type>
constexpr bool kHasLevels<Type, std::void_t<decltype(Type::kLevels)>> = true;

// The width of what a dot product is given.
template <class Type>
constexpr int kLevelBits = [] {
  if constexpr (kHasLevels<Type>)
    return Type::kLevelBits;
  else
    return Type::kBits;
}();

// The largest value that a dot product is given.
template <class Type>
constexpr int kLargestLevel = [] {
  if constexpr (kHasLevels<Type>) {
    int largest = 0;
    for (int level : Type::kLevels) largest = greater(largest, level + Type::kZero);
    return largest;
  } else {
    return (1 << Type::kBits) - 1;
  }
}();

// `kBits` bits from each of four bytes, starting at bit `shift`.
template <int kBits>
FORECHECK_INLINE uint32_t bit_field(const std::byte* source, int shift) {
  return load<uint32_t>(source) >> shift & kEachByte * ((1u << kBits) - 1);
}

// Sixteen bytes hold the first columns in their low halves, and the last in their high halves.
FORECHECK_INLINE uint32_t folded_nibbles(const std::byte* source, int column) {
  return bit_field<4>(source + column % 16, column / 16 * 4);
}

// A word of fifth bits, by column, and then the nibbles. The product moves bit i to byte i.
FORECHECK_INLINE uint32_t five_bit_codes(const std::byte* source, int column) {
  const uint32_t fifths = (load<uint32_t>(source) >> column & 15) * 0x00204081 & kEachByte;
  return folded_nibbles(source + 4, column) | fifths << 4;
}

// Two segments share 32 bytes.
FORECHECK_INLINE uint32_t paired_nibbles(const std::byte* source, int segment, int column) {
  return bit_field<4>(source + segment / 2 * 32 + column, segment % 2 * 4);
}

struct Q8_0 {
  static constexpr int kBits = 8, kZero = ByteDot::kZero, kSourceBytes = 34;
  using Scales = HalfScale;

  static uint32_t codes(const std::byte* source, int, int column) {
    return load<uint32_t>(source + 2 + column) ^ kZero * kEachByte;
  }

  FORECHECK_INLINE float quantise(const Segment& segment, int8_t* levels) {
    const float scale = segment.largest_magnitude() / 127;
    quantise_bytes(segment, scale, levels);
    return scale;
  }

  FORECHECK_INLINE Segment decode(const std::byte* source) {
    const float scale = from_f16(load<Half>(source) + Halves{})[0];
    float values[kSegmentColumns];
    for (int c = 0; c < kSegmentColumns; c++) values[c] = scale * int8_t(source[2 + c]);
    return load<Segment>(values);
  }
};

// GGUF's rule for Q4_0 and Q5_0: the first value of the largest magnitude becomes level -kZero.
template <int kZero>
FORECHECK_INLINE float quantise_around(const Segment& segment, int8_t* levels) {
  const float largest = segment.largest_magnitude();
  Ints columns = splat(kSegmentColumns - 1);
  for (int v = kSegmentVectors - 1; v >= 0; v--)
    columns = magnitude(segment.vectors[v]) == largest ? lane_numbers() + v * kLanes : columns;
  const int first = reduce(columns, [](Ints a, Ints b) { return lesser(a, b); });
  const float scale = segment.vectors[first / kLanes][first % kLanes] / -kZero, inverse = inverse_or_zero(scale);
  for (int v = 0; v < kSegmentVectors; v++) {
    const Ints codes = truncate(segment.vectors[v] * inverse + (kZero + 0.5f));
    store_bytes(levels + v * kLanes, lesser(codes, splat(2 * kZero - 1)) - kZero);
  }
  return scale;
}

struct Q4_0 {
  static constexpr int kBits = 4, kZero = 8, kSourceBytes = 18;
  using Scales = HalfScale;

  static uint32_t codes(const std::byte* source, int, int column) { return folded_nibbles(source + 2, column); }
  FORECHECK_INLINE float quantise(const Segment& segment, int8_t* levels) {
    return quantise_around<kZero>(segment, levels);
  }
};

struct Q4_1 {
  static constexpr int kBits = 4, kZero = 0, kSourceBytes = 20;
  using Scales = HalfScaleAndMinimum;

  static uint32_t codes(const std::byte* source, int, int column) { return folded_nibbles(source + 4, column); }
};

struct Q5_0 {
  static constexpr int kBits = 5, kZero = 16, kSourceBytes = 22;
  using Scales = HalfScale;

  static uint32_t codes(const std::byte* source, int, int column) { return five_bit_codes(source + 2, column); }
  FORECHECK_INLINE float quantise(const Segment& segment, int8_t* levels) {
    return quantise_around<kZero>(segment, levels);
  }
};

struct Q5_1 {
  static constexpr int kBits = 5, kZero = 0, kSourceBytes = 24;
  using Scales = HalfScaleAndMinimum;

  static uint32_t codes(const std::byte* source, int, int column) { return five_bit_codes(source + 4, column); }
};

struct Q4_K {
  static constexpr int kBits = 4, kZero = 0, kSourceBytes = 144;
  using Scales = Multiples<SixBitLayout>;

  static uint32_t codes(const std::byte* source, int segment, int column) {
    return paired_nibbles(source + 16, segment, column);
  }
};

struct Q5_K {
  static constexpr int kBits = 5, kZero = 0, kSourceBytes = 176;
  using Scales = Multiples<SixBitLayout>;

  static uint32_t codes(const std::byte* source, int segment, int column) {
    return paired_nibbles(source + 48, segment, column) | bit_field<1>(source + 16 + column, segment) << 4;
  }
};

struct Q6_K {
  static constexpr int kBits = 6, kZero = 32, kSourceBytes = 210;
  using Scales = Multiples<ByteLayout>;

  // Four segments share 64 bytes of nibbles and 32 of bit pairs.
  static uint32_t codes(const std::byte* source, int segment, int column) {
    const int half = segment / 4, quarter = segment % 4;
    return bit_field<4>(source + half * 64 + quarter % 2 * 32 + column, quarter / 2 * 4) |
           bit_field<2>(source + 128 + half * 32 + column, quarter * 2) << 4;
  }
};

// Four segments share 32 bytes.
FORECHECK_INLINE uint32_t bit_pairs(const std::byte* source, int segment, int column) {
  return bit_field<2>(source + segment / 4 * 32 + column, segment % 4 * 2);
}

struct Q2_K {
  static constexpr int kBits = 2, kZero = 0, kSourceBytes = 84;
  using Scales = Multiples<NibbleLayout>;

  static uint32_t codes(const std::byte* source, int segment, int column) {
    return bit_pairs(source + 16, segment, column);
  }
};

struct Q3_K {
  static constexpr int kBits = 3, kZero = 4, kSourceBytes = 110;
  using Scales = Multiples<SplitLayout>;

  static uint32_t codes(const std::byte* source, int segment, int column) {
    return bit_pairs(source + 32, segment, column) | bit_field<1>(source + column, segment) << 2;
  }
};

struct MXFP4 {
  static constexpr int kBits = 4, kLevelBits = 5, kZero = 12, kSourceBytes = 17;
  static constexpr int kLevels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  using Scales = ExponentScale;

  static uint32_t codes(const std::byte* source, int, int column) { return folded_nibbles(source + 1, column); }
};

struct IQ4_NL {
  static constexpr int kBits = 4, kLevelBits = 8, kZero = ByteDot::kZero, kSourceBytes = 18;
  static constexpr int kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  using Scales = HalfScale;

  static uint32_t codes(const std::byte* source, int, int column) { return folded_nibbles(source + 2, column); }
};

struct IQ4_XS : IQ4_NL {
  static constexpr int kSourceBytes = 136;
  using Scales = SegmentScales;

  static uint32_t codes(const std::byte* source, int segment, int column) {
    return folded_nibbles(source + 8 + 16 * segment, column);
  }
};
