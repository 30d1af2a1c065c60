// One row's segment as 8-bit levels, for products with a block format.
#pragma once

constexpr int kGroups = kSegmentColumns / 4;

// Inputs to narrow weights leave room for a weight in their byte, which winograd.h needs. All paths round so, to agree.
template <class Type>
constexpr bool kLeavesRoom = kLevelBits<Type> <= 6;
template <class Type>
constexpr int kLargestInput = kLeavesRoom<Type> ? 128 - (1 << kLevelBits<Type>) / 2 : 127;

// One scale for the segment, as in GGUF's Q8_0.
template <class Type>
struct PlainInput {
  using Scales = typename Type::Scales;

  int8_t levels[kSegmentColumns];
  float scale;
  union {
    int32_t starts[Scales::kParts];  // what cancels the codes' zero
    float sums[Scales::kParts];      // what the minimum multiplies
  };

  void write(const Segment& segment) {
    constexpr int kPartColumns = kSegmentColumns / Scales::kParts;
    // A NaN must reach the logits, where it is reported, rather than be rounded away here.
    scale = segment.largest_magnitude() / kLargestInput<Type> + segment.poison();
    quantise_bytes(segment, scale, levels);
    for (int part = 0; part < Scales::kParts; part++) {
      int16_t total = 0;
      for (int c = 0; c < kPartColumns; c++) total += levels[kPartColumns * part + c];
      if constexpr (Scales::kHasMinimum)
        sums[part] = scale * total;
      else
        starts[part] = -Type::kZero * total;
    }
  }
};

// For 8-bit codes on a CPU that sums byte products in 16 bits, where two of them could overflow.
//
// Of 8 columns, the quads {0, 1, 4, 5} and {2, 3, 6, 7} each share such a sum. A quad gets a step of
// its own, with which its levels of either sign add up to at most 128, and 128 * 255 fits. The step
// is a multiple of the segment's scale, applied by the instruction that widens the sum, so it is free.
// The error is about 0.6 of a PlainInput's on a model's activations, and 1.1 on normal values.
template <class Type>
struct QuadInput {
  // Rounding adds up to 2 to a quad's sum. The multiples keep a segment's sum within 32 bits.
  static constexpr float kRoom = 126, kLargestMultiple = 4096;

  int8_t levels[kSegmentColumns];
  int32_t multiples[kSegmentColumns / 8];  // 16 bits for each quad
  float scale;
  int32_t starts[1];

  // Gives each lane its quad's sum.
  FORECHECK_INLINE Floats quad_sums(Floats v) {
    const auto plus = [](Floats a, Floats b) { return a + b; };
    return combine_across<4 % kLanes>(combine_across<1>(v, plus), plus);
  }

  void write(const Segment& segment) {
    static_assert(kLanes == 8 && kLevelBits<Type> == 8);
    Segment steps;
    for (int v = 0; v < kSegmentVectors; v++) {
      const Floats shares = segment.vectors[v] * (1 / kRoom);
      steps.vectors[v] = greater(quad_sums(greater(shares, Floats{})), quad_sums(greater(-shares, Floats{})));
    }
    scale = steps.largest_magnitude() / kLargestMultiple + segment.poison();
    // The scale alone carries a NaN on. The multiples would be arbitrary, and overflow the sums.
    if (scale != scale) {
      *this = {{}, {}, scale, {}};
      return;
    }
    const float inverse = inverse_or_zero(scale);
    Ints total = {};
    for (int v = 0; v < kSegmentVectors; v++) {
      const Ints multiple = truncate(steps.vectors[v] * inverse) + 1;
      const Ints rounded = round_away(segment.vectors[v] * inverse / to_floats(multiple));
      store_bytes(levels + v * kLanes, rounded);
      multiples[v] = int32_t(uint32_t(multiple[0]) | uint32_t(multiple[2]) << 16);
      total += rounded * multiple;
    }
    starts[0] = -Type::kZero * lane_sum(total);
  }
};
