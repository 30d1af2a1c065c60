// GGUF's IQ2 and IQ3 formats, which store signs and a codebook index for every 4 or 8 weights.
//
// A segment is decoded into 4-bit codes. A codebook entry gives the ranks of its weights' magnitudes: four in its
// bytes' low nibbles, and any others in the high ones. A sign becomes a nibble's top bit. `octet` decodes group `i` of
// 8 weights, and `scale_bit` locates the scale of part `p`. Bits are counted from the end of the block's f16 scale.
#pragma once

// Moves seven sign bits to the tops of their nibbles.
FORECHECK_INLINE Words spread_signs(Words seven) { return seven * 0x01020408u & 0x08888888u; }

// Spreads seven signs and adds an eighth, which makes the number of negative ones even.
FORECHECK_INLINE Words signs_with_parity(Words seven) {
  const Words spread = spread_signs(seven);
  return spread | (spread * 0x11111111u & 0x80000000u);
}

FORECHECK_INLINE Words stored_signs(Words eight) { return spread_signs(eight & 127) | (eight << 24 & 0x80000000u); }

// A block's f16 scale, and its other fields as GGUF stores them. A part's scale is an odd multiple of a base step.
template <class Type, int kWords, int kScaleParts>
struct CodebookFields {
  static constexpr int kSegments = 8, kParts = kScaleParts;
  static constexpr bool kHasMinimum = false;

  Half super_scales[kStripRows];
  BitFields<kWords> fields;

  Floats scale(int output, int segment, int part) const {
    const Words multiple = fields.read(output, Type::scale_bit(kParts * segment + part), 4);
    return F16::read(super_scales + output) * to_floats(Ints(2 * multiple + 1)) * Type::kScaleFactor;
  }
};

template <class Type>
struct CodebookBlock {
  static constexpr int kCodebookSize = Type::kCodebookSize;

  typename Type::Scales scales;

  bool write(const std::byte* source, int row) {
    scales.fields.write(source + 2, row);
    return copy_finite(scales.super_scales[row], source);
  }

  __attribute__((always_inline)) Codes<4> codes(int segment, const uint32_t* codebook) const {
    Codes<4> decoded;
    for_tile<4>([&](int word, int v) {
      const auto field = [&](unsigned bit, int bits) { return scales.fields.read(v * kLanes, bit, bits); };
      const auto entry = [&](Words index) { return gather(codebook, index); };
      store(decoded.words[word] + v * kLanes, Type::octet(4 * segment + word, field, entry));
    });
    return decoded;
  }
};

struct IQ2 {
  static constexpr int kBits = 4, kLevelBits = 7, kZeroPoint = 43;
  static constexpr int kLevels[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
  static constexpr float kScaleFactor = 0.125f;
};

struct IQ2_XXS : IQ2 {
  static constexpr int kSourceBytes = 66, kCodebookSize = 256;
  using Scales = CodebookFields<IQ2_XXS, 16, 1>;

  static unsigned scale_bit(unsigned p) { return 64 * p + 60; }

  template <class Field, class Entry>
  FORECHECK_INLINE Words octet(unsigned i, Field field, Entry entry) {
    return entry(field(i / 4 * 64 + i % 4 * 8, 8)) | signs_with_parity(field(i / 4 * 64 + 32 + i % 4 * 7, 7));
  }
};

struct IQ2_XS : IQ2 {
  static constexpr int kSourceBytes = 74, kCodebookSize = 512;
  using Scales = CodebookFields<IQ2_XS, 18, 2>;

  static unsigned scale_bit(unsigned p) { return 512 + 4 * p; }

  template <class Field, class Entry>
  FORECHECK_INLINE Words octet(unsigned i, Field field, Entry entry) {
    return entry(field(16 * i, 9)) | signs_with_parity(field(16 * i + 9, 7));
  }
};

struct IQ2_S : IQ2 {
  static constexpr int kSourceBytes = 82, kCodebookSize = 1024;
  using Scales = CodebookFields<IQ2_S, 20, 2>;

  static unsigned scale_bit(unsigned p) { return 576 + 4 * p; }

  template <class Field, class Entry>
  FORECHECK_INLINE Words octet(unsigned i, Field field, Entry entry) {
    return entry(field(8 * i, 8) | field(512 + 2 * i, 2) << 8) | stored_signs(field(256 + 8 * i, 8));
  }
};

struct IQ3_XXS {
  static constexpr int kBits = 4, kLevelBits = 7, kZeroPoint = 62, kSourceBytes = 98, kCodebookSize = 256;
  static constexpr int kLevels[] = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62};
  static constexpr float kScaleFactor = 0.25f;
  using Scales = CodebookFields<IQ3_XXS, 24, 1>;

  static unsigned scale_bit(unsigned p) { return 512 + 32 * p + 28; }

  template <class Field, class Entry>
  FORECHECK_INLINE Words octet(unsigned i, Field field, Entry entry) {
    const auto quad = [&](unsigned q) { return entry(field(8 * q, 8)); };
    return quad(2 * i) | quad(2 * i + 1) << 4 | signs_with_parity(field(512 + i / 4 * 32 + i % 4 * 7, 7));
  }
};

struct IQ3_S {
  static constexpr int kBits = 4, kLevelBits = 5, kZeroPoint = 15, kSourceBytes = 110, kCodebookSize = 512;
  static constexpr int kLevels[] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
  static constexpr float kScaleFactor = 1;
  using Scales = CodebookFields<IQ3_S, 27, 1>;

  static unsigned scale_bit(unsigned p) { return 832 + 4 * p; }

  template <class Field, class Entry>
  FORECHECK_INLINE Words octet(unsigned i, Field field, Entry entry) {
    const auto quad = [&](unsigned q) { return entry(field(8 * q, 8) | field(512 + q, 1) << 8); };
    return quad(2 * i) | quad(2 * i + 1) << 4 | stored_signs(field(576 + 8 * i, 8));
  }
};

template <class Type>
using CodebookQuant = FloatScaledQuant<Type, CodebookBlock<Type>>;
