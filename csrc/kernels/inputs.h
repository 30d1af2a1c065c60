// Rounds a row's inputs to 8-bit levels, for products with a block format.
#pragma once

// Inputs to narrow weights leave room for a weight in their byte, which winograd.h needs. All paths round so, to agree.
template <class Type>
constexpr bool kLeavesRoom = kLevelBits<Type> <= 5;
template <class Type>
constexpr int kLargestInput = kLeavesRoom<Type> ? 128 - (1 << kLevelBits<Type>) / 2 : 127;

// The step between the levels of inputs that share a scale.
template <class Type, int kCount>
FORECHECK_INLINE float input_scale(const Segment* segments) {
  // As integers, magnitudes keep their order, and a NaN is the largest.
  Ints largest = {};
  for_tile<kCount, kSegmentVectors>(
      [&](int s, int v) { largest = greater(largest, Ints(magnitude(segments[s].vectors[v]))); });
  const int32_t bits = reduce(largest, [](Ints a, Ints b) { return greater(a, b); });
  // A NaN must reach the logits, where it is reported, rather than be rounded away here.
  return load<float>(&bits) / kLargestInput<Type> + load<float>(&bits) * 0;
}

// A segment's levels with a lane for each, since bytes that were just stored are slow to read back.
struct InputLevels {
  Ints vectors[kSegmentVectors];

  __attribute__((always_inline)) InputLevels(const Segment& segment, float scale) {
    const float inverse = inverse_or_zero(scale);
    for (int v = 0; v < kSegmentVectors; v++)
      vectors[v] = scale == scale ? round_away(segment.vectors[v] * inverse) : Ints{};
  }

  __attribute__((always_inline)) void store(int8_t* levels) const {
    for (int v = 0; v < kSegmentVectors; v++) store_bytes(levels + v * kLanes, vectors[v]);
  }

  // The sum of `term(levels)` over stretch `index` of kCount groups.
  template <int kCount, class Term>
  __attribute__((always_inline)) int32_t sum(int index, const Term& term) const {
    Ints total = {};
    FORECHECK_UNROLL
    for (int v = 0; v < kSegmentVectors; v++)
      total += (lane_numbers() + v * kLanes) / (4 * kCount) == index ? term(vectors[v]) : Ints{};
    return lane_sum(total);
  }

  template <int kCount>
  __attribute__((always_inline)) int32_t sum(int index) const {
    return sum<kCount>(index, [](Ints x) { return x; });
  }
};

// For 8-bit codes on a CPU that sums byte products in 16 bits, where two of them could overflow.
//
// Of 8 columns, the quads {0, 1, 4, 5} and {2, 3, 6, 7} each share such a sum. A quad gets a step of
// its own, with which its levels of either sign add up to at most 128, and 128 * 255 fits. The step
// is a multiple of the segment's scale, applied by the instruction that widens the sum, so it is free.
// The error is about 0.6 of that of one step for the segment on a model's activations, and 1.1 on normal values.
template <class Type>
struct QuadInput {
  // Rounding adds up to 2 to a quad's sum. The multiples keep a segment's sum within 32 bits.
  static constexpr float kRoom = 126, kLargestMultiple = 4096;

  int8_t levels[kSegmentColumns];
  int32_t multiples[kSegmentColumns / 8];  // 16 bits for each quad
  float scale;
  int32_t start;  // what cancels the codes' zero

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
      multiples[v] = pair_of(multiple[0], multiple[2]);
      total += rounded * multiple;
    }
    start = -Type::kZero * lane_sum(total);
  }
};
