// The ways in which GGUF scales a block's levels, each laid out with a lane for each row of a strip.
// A weight is `scale * level + minimum`. A block has kSegments segments, and a segment kParts scales.
// `write` takes one row's block as GGUF stores it, and is false if a scale is not finite.
#pragma once

FORECHECK_INLINE bool copy_finite(Half& target, const std::byte* source) {
  target = load<Half>(source);
  return (target & 0x7c00) != 0x7c00;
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
  Floats minimum(int output, int) const { return F16::read(minima + output); }
};

// Each segment's scale and minimum are 6-bit multiples of a unit for the whole block.
struct SixBitScales {
  static constexpr int kSegments = 8, kParts = 1;
  static constexpr bool kHasMinimum = true;

  Half scale_units[kStripRows], minimum_units[kStripRows];
  uint32_t bytes[2][kStripRows];  // a segment's scale, below the top two bits of its minimum
  uint32_t nibbles[kStripRows];   // the rest of its minimum

  bool write(const std::byte* source, int row) {
    // The first four of each have a byte of their own, and lend its top two bits to the last four.
    const uint32_t first = load<uint32_t>(source + 4), second = load<uint32_t>(source + 8);
    const uint32_t rest = load<uint32_t>(source + 12);
    const uint32_t scales[] = {first & 0x3f3f3f3f, (rest & 0x0f0f0f0f) | (first >> 2 & 0x30303030)};
    const uint32_t minima[] = {second & 0x3f3f3f3f, (rest >> 4 & 0x0f0f0f0f) | (second >> 2 & 0x30303030)};
    for (int half = 0; half < 2; half++) bytes[half][row] = scales[half] | (minima[half] & 0x30303030) << 2;
    nibbles[row] = 0;
    for (int segment = 0; segment < kSegments; segment++)
      nibbles[row] |= (minima[segment / 4] >> segment % 4 * 8 & 15) << 4 * segment;
    return copy_finite(scale_units[row], source) && copy_finite(minimum_units[row], source + 2);
  }

  Words byte(int output, int segment) const { return load<Words>(bytes[segment / 4] + output) >> segment % 4 * 8; }

  Floats scale(int output, int segment, int) const {
    return F16::read(scale_units + output) * to_floats(Ints(byte(output, segment) & 63));
  }

  Floats minimum(int output, int segment) const {
    const Words multiple = (byte(output, segment) >> 2 & 0x30) | (load<Words>(nibbles + output) >> 4 * segment & 15);
    return -(F16::read(minimum_units + output) * to_floats(Ints(multiple)));
  }
};

// Each half of a segment has a signed 8-bit multiple of a unit for the whole block.
struct ByteScales {
  static constexpr int kSegments = 8, kParts = 2;
  static constexpr bool kHasMinimum = false;

  Half units[kStripRows];
  uint32_t multiples[4][kStripRows];

  bool write(const std::byte* source, int row) {
    for (int word = 0; word < 4; word++) multiples[word][row] = load<uint32_t>(source + 192 + 4 * word);
    return copy_finite(units[row], source + 208);
  }

  Floats scale(int output, int segment, int part) const {
    const int index = kParts * segment + part;
    const Words on_top = load<Words>(multiples[index / 4] + output) << (24 - index % 4 * 8);
    return F16::read(units + output) * to_floats(Ints(on_top) >> 24);
  }
};
