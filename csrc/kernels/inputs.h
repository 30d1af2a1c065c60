// One row's segment as 8-bit levels, for products with a block format.
#pragma once

constexpr int kGroups = kSegmentColumns / 4;

// Inputs to narrow weights leave room for a weight in their byte, which winograd.h needs. All paths round so, to agree.
template <class Type>
constexpr bool kLeavesRoom = kLevelBits<Type> <= 5;
template <class Type>
constexpr int kLargestInput = kLeavesRoom<Type> ? 128 - (1 << kLevelBits<Type>) / 2 : 127;

// A 16-bit partial sum that starts by cancelling the codes' zero may wrap on its way, and still ends in range. Where
// that lets it take a whole part, the part needs only one widening.
template <class Type>
constexpr bool kCentresPartialSums = SmallDot::kIsNarrow && kLevelBits<Type> < 8 && Type::kZero > 0 &&
                                     Type::kZero* kLargestInput<Type>*(kSegmentColumns / Type::Scales::kParts / 2) <
                                         1 << 15;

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

  // The sum of `term(v)` over the vectors and lanes of a part.
  template <class Term>
  FORECHECK_INLINE int32_t sum_part(int part, const Term& term) {
    constexpr int kVectors = kSegmentVectors / Scales::kParts;
    Ints total = {};
    for (int v = part * kVectors; v < (part + 1) * kVectors; v++) total += term(v);
    return lane_sum(total);
  }

  // Leaves the levels in `wide` too, since bytes that were just stored are slow to read back.
  __attribute__((always_inline)) void write(const Segment& segment, Ints (&wide)[kSegmentVectors]) {
    const float largest = segment.largest_magnitude_or_nan();
    // A NaN must reach the logits, where it is reported, rather than be rounded away here.
    const float step = largest / kLargestInput<Type> + largest * 0, inverse = inverse_or_zero(step);
    for (int v = 0; v < kSegmentVectors; v++) {
      wide[v] = step == step ? round_away(segment.vectors[v] * inverse) : Ints{};
      store_bytes(levels + v * kLanes, wide[v]);
    }
    scale = step;
    for (int part = 0; part < Scales::kParts; part++) {
      const int32_t total = sum_part(part, [&](int v) { return wide[v]; });
      if constexpr (Scales::kHasMinimum) {
        sums[part] = step * total;
      } else if constexpr (kCentresPartialSums<Type>) {
        // A lane's high half sums the last two columns of each group.
        const int32_t high = sum_part(part, [&](int v) { return lane_numbers() % 4 >= 2 ? wide[v] : Ints{}; });
        starts[part] = int32_t(uint16_t(-Type::kZero * (total - high)) | uint32_t(-Type::kZero * high) << 16);
      } else {
        starts[part] = -Type::kZero * total;
      }
    }
  }

  void write(const Segment& segment) {
    Ints wide[kSegmentVectors];
    write(segment, wide);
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
