// GGUF's IQ1, IQ2 and IQ3 formats, which store a codebook index for every 4 or 8 weights.
//
// A segment is decoded into 4-bit codes. A codebook entry gives the ranks of its weights' magnitudes: four in its
// bytes' low nibbles, and any others in the high ones. A sign becomes a nibble's top bit.
//
// A format's `index` reads index `i` of a GGUF block, and `word` makes a word of the block's other packed fields. In
// those, `scale_bit` locates the scale of part `p`, and `signs` gives a segment's sign word, in which the eight weights
// of octet k have bit k of their nibbles.
#pragma once

// Reads `count` bits, which lie within two bytes, from bit `first` on.
FORECHECK_INLINE uint32_t bits_at(const std::byte* source, int first, int count) {
  const uint32_t bytes = first % 8 + count > 8 ? load<uint16_t>(source + first / 8) : uint8_t(source[first / 8]);
  return bytes >> first % 8 & ((1u << count) - 1);
}

// Makes a sign word from four fields of kCount signs, which lie `stride` bits apart.
template <int kCount>
FORECHECK_INLINE uint32_t sign_word(const std::byte* source, int first, int stride) {
  uint32_t word = 0;
  FORECHECK_UNROLL
  for (int k = 0; k < 4; k++) {
    const uint32_t signs = bits_at(source, first + k * stride, kCount);
    word |= (((signs & 127) * 0x01020408u & 0x08888888u) | (signs >> 7) << 31) >> (3 - k);
  }
  return word;
}

// Some formats leave out each eighth sign, which makes the number of negative ones even. Their sign words are stored
// as running XORs of seven nibbles, whose differences give all eight. The top nibble is then free for a scale.
FORECHECK_INLINE uint32_t seven_signs(const std::byte* source, int first, int stride, uint32_t top_nibble) {
  uint32_t word = sign_word<7>(source, first, stride);
  for (int shift = 4; shift < 32; shift *= 2) word ^= word << shift;
  return (word & 0x0fffffff) | top_nibble << 28;
}

FORECHECK_INLINE Words eight_signs(Words seven) { return (seven & 0x0fffffff) ^ seven << 4; }

// A block's f16 scale and its packed fields. A part's scale is an odd multiple of a base step.
template <class Type, int kWords, int kScaleParts, int kScaleBits = 4>
struct CodebookFields {
  static constexpr int kSegments = 8, kParts = kScaleParts;
  static constexpr bool kHasMinimum = false;

  Half super_scales[kStripRows];
  BitFields<kWords> fields;

  bool write(const std::byte* source, int row) {
    FORECHECK_UNROLL
    for (int word = 0; word < kWords; word++) fields.words[word][row] = Type::word(source + 2, word);
    return copy_finite(super_scales[row], source);
  }

  Words signs(int output, int segment) const { return Type::signs(fields, output, segment); }

  Floats scale(int output, int segment, int part) const {
    const Words multiple = fields.read(output, Type::scale_bit(kParts * segment + part), kScaleBits);
    return F16::read(super_scales + output) * to_floats(Ints(2 * multiple + 1)) * Type::kScaleFactor;
  }
};

// The indices are not interleaved as other fields are, since each is looked up by a load of its own. On Zen 3 that is
// 1.7 times as fast as the instruction that gathers.
template <class Type>
struct CodebookBlock {
  static constexpr int kIndexBits = Type::kIndexBits, kCodebookSize = 1 << kIndexBits;
  static constexpr int kOctetEntries = Type::kOctetEntries, kIndices = 32 * kOctetEntries;
  static constexpr int kRowWords = kIndices * kIndexBits / 32;

  uint32_t indices[kStripRows][kRowWords];
  typename Type::Scales scales;

  bool write(const std::byte* source, int row) {
    uint32_t packed[kRowWords + 1] = {};
    _Pragma("GCC unroll 64") for (int i = 0; i < kIndices; i++) {
      const uint64_t shifted = uint64_t(Type::index(source, i)) << i * kIndexBits % 32;
      packed[i * kIndexBits / 32] |= uint32_t(shifted), packed[i * kIndexBits / 32 + 1] |= uint32_t(shifted >> 32);
    }
    __builtin_memcpy(indices[row], packed, sizeof indices[row]);
    return scales.write(source, row);
  }

  // Looks up the indices from `4 * four` on, with a lane for each row from `output` on. A load may run on into
  // `scales`.
  __attribute__((always_inline)) void look_up(const uint32_t* codebook, int output, unsigned four,
                                              Words* entries) const {
    const unsigned bit = 4 * kIndexBits * four;
    const std::byte* const first = reinterpret_cast<const std::byte*>(this) + output * sizeof indices[0] + bit / 8;
    uint64_t rows[kLanes];
    FORECHECK_UNROLL
    for (int lane = 0; lane < kLanes; lane++) rows[lane] = load<uint64_t>(first + lane * sizeof indices[0]) >> bit % 8;
    FORECHECK_UNROLL
    for (int i = 0; i < 4; i++) {
      Words found = {};
      FORECHECK_UNROLL
      for (int lane = 0; lane < kLanes; lane++)
        found[lane] = codebook[rows[lane] >> i * kIndexBits & (kCodebookSize - 1)];
      entries[i] = found;
    }
  }

  // Inlining this into every tile would take the compiler long, and gain little.
  __attribute__((noinline)) Codes<4> codes(int segment, const uint32_t* codebook) const {
    Codes<4> decoded;
    _Pragma("GCC unroll 1") for (int output = 0; output < kStripRows; output += kLanes) {
      Words entries[4 * kOctetEntries];
      FORECHECK_UNROLL
      for (int i = 0; i < kOctetEntries; i++) look_up(codebook, output, kOctetEntries * segment + i, entries + 4 * i);
      const Words signs = scales.signs(output, segment);
      FORECHECK_UNROLL
      for (int k = 0; k < 4; k++) {
        Words ranks = entries[kOctetEntries * k];
        if constexpr (kOctetEntries == 2) ranks |= entries[2 * k + 1] << 4;
        store(decoded.words[k] + output, ranks | (signs << (3 - k) & 0x88888888u));
      }
    }
    return decoded;
  }
};

// The bases of the formats whose first eight packed words are sign words.
struct StoredSigns {
  template <class Fields>
  FORECHECK_INLINE Words signs(const Fields& fields, int output, int segment) {
    return load<Words>(fields.words[segment] + output);
  }
  static unsigned scale_bit(unsigned p) { return 256 + 4 * p; }
};

struct SignsWithParity {
  template <class Fields>
  FORECHECK_INLINE Words signs(const Fields& fields, int output, int segment) {
    return eight_signs(StoredSigns::signs(fields, output, segment));
  }
  static unsigned scale_bit(unsigned p) { return 32 * p + 28; }
};

struct IQ3_S : StoredSigns {
  static constexpr int kBits = 4, kLevelBits = 5, kZeroPoint = 15, kSourceBytes = 110;
  static constexpr int kIndexBits = 9, kOctetEntries = 2;
  static constexpr int kLevels[] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
  static constexpr float kScaleFactor = 1;
  using Scales = CodebookFields<IQ3_S, 9, 1>;

  static uint32_t index(const std::byte* source, int i) {
    return uint8_t(source[2 + i]) | bits_at(source + 66, i, 1) << 8;
  }
  static uint32_t word(const std::byte* source, int w) {
    return w < 8 ? sign_word<8>(source + 72, 32 * w, 8) : load<uint32_t>(source + 104);
  }
};

struct IQ3_XXS : SignsWithParity {
  static constexpr int kBits = 4, kLevelBits = 7, kZeroPoint = 62, kSourceBytes = 98;
  static constexpr int kIndexBits = 8, kOctetEntries = 2;
  static constexpr int kLevels[] = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62};
  static constexpr float kScaleFactor = 0.25f;
  using Scales = CodebookFields<IQ3_XXS, 8, 1>;

  static uint32_t index(const std::byte* source, int i) { return uint8_t(source[2 + i]); }
  static uint32_t word(const std::byte* source, int w) {
    return seven_signs(source + 64, 32 * w, 7, bits_at(source + 64, 32 * w + 28, 4));
  }
};

struct IQ2 {
  static constexpr int kBits = 4, kLevelBits = 7, kZeroPoint = 43, kOctetEntries = 1;
  static constexpr int kLevels[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
  static constexpr float kScaleFactor = 0.125f;
};

struct IQ2_S : IQ2, StoredSigns {
  static constexpr int kSourceBytes = 82, kIndexBits = 10;
  using Scales = CodebookFields<IQ2_S, 10, 2>;

  static uint32_t index(const std::byte* source, int i) {
    return uint8_t(source[2 + i]) | bits_at(source + 66, 2 * i, 2) << 8;
  }
  static uint32_t word(const std::byte* source, int w) {
    return w < 8 ? sign_word<8>(source + 32, 32 * w, 8) : load<uint32_t>(source + 72 + 4 * (w - 8));
  }
};

// The first eight scales lie in the sign words, and the others in a ninth word.
struct IQ2_XS : IQ2, SignsWithParity {
  static constexpr int kSourceBytes = 74, kIndexBits = 9;
  using Scales = CodebookFields<IQ2_XS, 9, 2>;

  static uint32_t index(const std::byte* source, int i) { return bits_at(source + 2, 16 * i, 9); }
  static uint32_t word(const std::byte* source, int w) {
    return w < 8 ? seven_signs(source, 64 * w + 9, 16, bits_at(source + 64, 4 * w, 4)) : load<uint32_t>(source + 68);
  }
  static unsigned scale_bit(unsigned p) { return p < 8 ? 32 * p + 28 : 224 + 4 * p; }
};

struct IQ2_XXS : IQ2, SignsWithParity {
  static constexpr int kSourceBytes = 66, kIndexBits = 8;
  using Scales = CodebookFields<IQ2_XXS, 8, 1>;

  static uint32_t index(const std::byte* source, int i) { return uint8_t(source[2 + i / 4 * 8 + i % 4]); }
  static uint32_t word(const std::byte* source, int w) {
    return seven_signs(source, 64 * w + 32, 7, bits_at(source, 64 * w + 60, 4));
  }
};

// IQ1's entries are signed already: -1, 0 or 1. In place of signs, one bit moves 8 or 32 weights an eighth up or down.
struct IQ1 {
  static constexpr int kBits = 4, kLevelBits = 5, kZeroPoint = 9, kIndexBits = 11, kOctetEntries = 1;
  static constexpr int kLevels[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
  static constexpr float kScaleFactor = 0.125f;
};

// IQ1_M's block ends in four 16-bit numbers. Each has four parts' multiples, and then a nibble of the f16 scale.
struct IQ1MFields {
  static constexpr int kSegments = 8, kParts = 2;
  static constexpr bool kHasMinimum = false;

  BitFields<2> multiples;
  BitFields<1> shifts;

  template <class Word>
  FORECHECK_INLINE Word super_scale(Word low, Word high) {
    return (low >> 12 & 0xf) | (low >> 24 & 0xf0) | (high >> 4 & 0xf00) | (high >> 16 & 0xf000);
  }

  bool write(const std::byte* source, int row) {
    uint32_t word = 0;
    for (int octet = 0; octet < 32; octet++) word |= bits_at(source + 32, 4 * octet + 3, 1) << octet;
    shifts.words[0][row] = word;
    multiples.write(source + 48, row);
    return is_finite(Half(super_scale(multiples.words[0][row], multiples.words[1][row])));
  }

  Words signs(int output, int segment) const { return shifts.read(output, 4 * segment, 4) * 0x11111111u; }

  Floats scale(int output, int segment, int part) const {
    const unsigned p = kParts * segment + part;
    const Words bits = super_scale(load<Words>(multiples.words[0] + output), load<Words>(multiples.words[1] + output));
    const Words multiple = multiples.read(output, p / 4 * 16 + p % 4 * 3, 3);
    return from_f16(__builtin_convertvector(bits, Halves)) * IQ1::kScaleFactor * to_floats(Ints(2 * multiple + 1));
  }
};

struct IQ1_M : IQ1 {
  static constexpr int kSourceBytes = 56;
  using Scales = IQ1MFields;

  static uint32_t index(const std::byte* source, int i) {
    return uint8_t(source[i]) | bits_at(source + 32, 4 * i, 3) << 8;
  }
};

// The one packed word has a nibble for each segment: its scale, and then its shift.
struct IQ1_S : IQ1 {
  static constexpr int kSourceBytes = 50;
  using Scales = CodebookFields<IQ1_S, 1, 1, 3>;

  static uint32_t index(const std::byte* source, int i) {
    return uint8_t(source[2 + i]) | bits_at(source + 34, i / 4 * 16 + i % 4 * 3, 3) << 8;
  }
  static uint32_t word(const std::byte* source, int) {
    uint32_t nibbles = 0;
    for (int s = 0; s < 8; s++) nibbles |= bits_at(source + 32, 16 * s + 12, 4) << 4 * s;
    return nibbles;
  }
  static unsigned scale_bit(unsigned p) { return 4 * p; }
  FORECHECK_INLINE Words signs(const BitFields<1>& fields, int output, int segment) {
    return -fields.read(output, 4 * segment + 3, 1);
  }
};

template <class Type>
using CodebookQuant = FloatScaledQuant<Type, CodebookBlock<Type>>;
