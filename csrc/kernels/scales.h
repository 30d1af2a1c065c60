// The scale layouts of GGUF's blocks, each stored with a lane for each row of a strip. A weight is `scale * level +
// minimum`. A block has kSegments segments, and a segment has kParts parts with a scale each. `write` takes one row's
// block as GGUF stores it, and returns false if a scale is not finite.
#pragma once

constexpr uint32_t kEachByte = 0x01010101;

FORECHECK_INLINE bool is_finite(Half value) { return (value & 0x7c00) != 0x7c00; }
FORECHECK_INLINE bool copy_finite(Half& target, const std::byte* source) {
  return is_finite(target = load<Half>(source));
}

struct HalfScale {
  static constexpr int kSegments = 1, kParts = 1;
  static constexpr bool kHasMinimum = false;

  Half scales[kStripRows];

  bool write(const std::byte* source, int row) { return copy_finite(scales[row], source); }
  Floats scale(int output, int, int) const { return F16::read(scales + output); }
};

struct HalfScaleAndMinimum : HalfScale {
  static constexpr bool kHasMinimum = true;

  Half minima[kStripRows];

  bool write(const std::byte* source, int row) {
    return HalfScale::write(source, row) && copy_finite(minima[row], source + 2);
  }
  Floats minimum(int output, int, int) const { return F16::read(minima + output); }
};

// kWords words of each row's block, as GGUF stores them. No bit field lies across two words.
template <int kWords>
struct BitFields {
  uint32_t words[kWords][kStripRows];

  void write(const std::byte* source, int row) {
    for (int word = 0; word < kWords; word++) words[word][row] = load<uint32_t>(source + 4 * word);
  }

  __attribute__((always_inline)) Words read(int output, unsigned bit, int bits) const {
    return load<Words>(words[bit / 32] + output) >> bit % 32 & ((1u << bits) - 1);
  }

  // Reads the same bit field from each of a word's four bytes.
  __attribute__((always_inline)) Words read_four(int output, int word, int shift, int bits) const {
    return load<Words>(words[word] + output) >> shift & kEachByte * ((1u << bits) - 1);
  }
};

// A K-quant scales each part by a small integer times the super-block's f16 scale. `Layout` reads the integers of four
// consecutive parts as bytes. The matmul takes them as 16-bit pairs: the even bytes, or the odd ones.
constexpr int pair_index(int part) { return part / 4 * 2 + part % 2; }
constexpr int half_of_pair(int part) { return part / 2 % 2; }

template <class Layout>
struct KQuantScales : Layout {
  static constexpr int kSegments = 8;

  FORECHECK_INLINE Ints pair(Words bytes, int number) {
    const UnsignedShorts both = UnsignedShorts(bytes);
    if constexpr (Layout::kHasMinimum) return Ints(number % 2 ? both >> 8 : both & 255);  // never negative
    return Ints(Shorts(number % 2 ? both : both << 8) >> 8);
  }

  Ints scale_pair(int output, int number) const { return pair(this->scale_bytes(output, number / 2), number); }
  Ints minimum_pair(int output, int number) const { return pair(this->minimum_bytes(output, number / 2), number); }
  Floats super_scale(int output) const { return F16::read(this->super_scales + output); }
  Floats super_minimum(int output) const { return -F16::read(this->super_minima + output); }

  Floats scale(int output, int segment, int part) const {
    const int index = Layout::kParts * segment + part;
    return super_scale(output) * to_floats(pair_half(scale_pair(output, pair_index(index)), half_of_pair(index)));
  }

  Floats minimum(int output, int segment, int part) const {
    const int index = Layout::kParts * segment + part;
    return super_minimum(output) * to_floats(pair_half(minimum_pair(output, pair_index(index)), half_of_pair(index)));
  }
};

// Q4_K and Q5_K: each segment has a 6-bit scale and a 6-bit minimum. The first four of each have a byte of their own,
// whose top two bits belong to the last four.
struct Q4KScaleLayout {
  static constexpr int kParts = 1;
  static constexpr bool kHasMinimum = true;

  Half super_scales[kStripRows], super_minima[kStripRows];
  BitFields<3> fields;

  bool write(const std::byte* source, int row) {
    fields.write(source + 4, row);
    return copy_finite(super_scales[row], source) && copy_finite(super_minima[row], source + 2);
  }

  Words bytes(int output, int word, int four) const {
    if (four == 0) return fields.read_four(output, word, 0, 6);
    return fields.read_four(output, 2, 4 * word, 4) |
           (load<Words>(fields.words[word] + output) >> 2 & 0x30 * kEachByte);
  }

  Words scale_bytes(int output, int four) const { return bytes(output, 0, four); }
  Words minimum_bytes(int output, int four) const { return bytes(output, 1, four); }
};

// Q6_K: each half of a segment has a signed byte as its scale.
struct Q6KScaleLayout {
  static constexpr int kParts = 2;
  static constexpr bool kHasMinimum = false;

  Half super_scales[kStripRows];
  BitFields<4> fields;

  bool write(const std::byte* source, int row) {
    fields.write(source + 192, row);
    return copy_finite(super_scales[row], source + 208);
  }

  Words scale_bytes(int output, int four) const { return fields.read_four(output, four, 0, 8); }
};

// Q2_K: each half of a segment has a byte, with 4 bits for its scale and 4 for its minimum.
struct Q2KScaleLayout {
  static constexpr int kParts = 2;
  static constexpr bool kHasMinimum = true;

  Half super_scales[kStripRows], super_minima[kStripRows];
  BitFields<4> fields;

  bool write(const std::byte* source, int row) {
    fields.write(source, row);
    return copy_finite(super_scales[row], source + 80) && copy_finite(super_minima[row], source + 82);
  }

  Words scale_bytes(int output, int four) const { return fields.read_four(output, four, 0, 4); }
  Words minimum_bytes(int output, int four) const { return fields.read_four(output, four, 4, 4); }
};

// Q3_K: each half of a segment has a 6-bit scale, offset by 32: a nibble in the first 8 bytes, two bits in the last 4.
struct Q3KScaleLayout {
  static constexpr int kParts = 2;
  static constexpr bool kHasMinimum = false;

  Half super_scales[kStripRows];
  BitFields<3> fields;

  bool write(const std::byte* source, int row) {
    fields.write(source + 96, row);
    return copy_finite(super_scales[row], source + 108);
  }

  Words scale_bytes(int output, int four) const {
    const Words low = fields.read_four(output, four % 2, four / 2 * 4, 4);
    return Words(Bytes(low | fields.read_four(output, 2, 2 * four, 2) << 4) - 32);
  }
};

// IQ4_XS: each segment has a 6-bit scale, offset by 32: two bits in one field, and a nibble in the next.
struct IQ4XSScales {
  static constexpr int kSegments = 8, kParts = 1;
  static constexpr bool kHasMinimum = false;

  Half super_scales[kStripRows];
  uint16_t pairs[kStripRows];
  BitFields<1> nibbles;

  bool write(const std::byte* source, int row) {
    pairs[row] = load<uint16_t>(source + 2);
    nibbles.write(source + 4, row);
    return copy_finite(super_scales[row], source);
  }

  Floats scale(int output, int segment, int) const {
    const Words high = widen(load<Halves>(pairs + output)) >> 2 * segment & 3;
    return F16::read(super_scales + output) * to_floats(Ints(nibbles.read(output, 4 * segment, 4) | high << 4) - 32);
  }
};

// MXFP4: a power of two, halved since kLevels is doubled. 2^-127 is taken as zero, because subnormals would be slow.
struct E8M0Scale {
  static constexpr int kSegments = 1, kParts = 1;
  static constexpr bool kHasMinimum = false;

  uint8_t exponents[kTileVectors / 2][kLanes][2];  // two vectors share the halves of a lane

  bool write(const std::byte* source, int row) {
    return (exponents[row / kLanes / 2][row % kLanes][row / kLanes % 2] = uint8_t(*source)) != 0xff;
  }

  Floats scale(int output, int, int) const {
    const Words both = widen(load<Halves>(exponents[output / kLanes / 2]));
    return Floats((both >> output / kLanes % 2 * 8 & 0xff) << 23) * 0.5f;
  }
};

// NVFP4: each half of a segment has an unsigned 8-bit float, with 4 bits of exponent. It is halved, as MXFP4's is.
struct E4M3Scales {
  static constexpr int kSegments = 2, kParts = 2;
  static constexpr bool kHasMinimum = false;
  static constexpr uint8_t kNaN = 0x7f;

  uint16_t pairs[kSegments][kStripRows];

  bool write(const std::byte* source, int row) {
    bool finite = true;
    for (int s = 0; s < kSegments; s++) pairs[s][row] = load<uint16_t>(source + 2 * s);
    for (int i = 0; i < kSegments * kParts; i++) finite &= uint8_t(source[i]) < kNaN;
    return finite;
  }

  // In an f16's bits, the number comes out 2^8 times too small, even if it is subnormal.
  Floats scale(int output, int segment, int part) const {
    const Halves both = load<Halves>(pairs[segment] + output);
    return from_f16((part ? both >> 1 : both << 7) & 0x3f80) * 0x1p7f;
  }
};
