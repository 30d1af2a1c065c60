// Quantises a row's inputs (activations) to 8-bit levels, for a matmul with a block format.
#pragma once

// winograd.h adds a weight to an input within a byte. Every path leaves that headroom, so that all round alike.
template <class Type>
constexpr bool kNeedsHeadroom = kLevelBits<Type> <= 5;
template <class Type>
constexpr int kMaxInput = kNeedsHeadroom<Type> ? 128 - (1 << kLevelBits<Type>) / 2 : 127;

// The scale that the inputs of kCount segments share.
template <class Type, int kCount>
FORECHECK_INLINE float input_scale(const Segment* segments) {
  // Compared as integers, magnitudes keep their order, and a NaN is the largest.
  Ints largest = {};
  for_tile<kCount, kSegmentVectors>(
      [&](int s, int v) { largest = max_of(largest, Ints(magnitude(segments[s].vectors[v]))); });
  const int32_t bits = reduce(largest, [](Ints a, Ints b) { return max_of(a, b); });
  // A NaN must reach the logits, where it is reported, rather than be rounded away here.
  return load<float>(&bits) / kMaxInput<Type> + load<float>(&bits) * 0;
}

// A segment's quantised inputs with a lane for each, since bytes that were just stored are slow to read back.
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

  // Sums `term(levels)` over the kCount groups that begin at group `index * kCount`.
  template <int kCount, class Term>
  __attribute__((always_inline)) int32_t sum(int index, const Term& term) const {
    Ints total = {};
    FORECHECK_UNROLL
    for (int v = 0; v < kSegmentVectors; v++)
      total += (lane_indices() + v * kLanes) / (4 * kCount) == index ? term(vectors[v]) : Ints{};
    return reduce_sum(total);
  }

  template <int kCount>
  __attribute__((always_inline)) int32_t sum(int index) const {
    return sum<kCount>(index, [](Ints x) { return x; });
  }
};

// Inputs for 8-bit weights on AVX2, which sums byte products in 16 bits, where two of them could overflow.
//
// In every 8 columns, the quads {0, 1, 4, 5} and {2, 3, 6, 7} each share such a sum. Each quad gets its own step, at
// which its levels of either sign add up to at most 128, so that 128 * 255 fits. The step is a multiple of the
// segment's scale, and costs nothing: the instruction that widens the sum applies it.
template <class Type>
struct QuadInput {
  // Rounding adds up to 2 to a quad's sum. The limit on the multiples keeps a segment's sum within 32 bits.
  static constexpr float kMaxQuadSum = 126, kMaxMultiple = 4096;

  int8_t levels[kSegmentColumns];
  int32_t multiples[kSegmentColumns / 8];  // 16 bits for each quad
  float scale;
  int32_t start;  // the sum's initial value, which cancels the zero point

  // Gives each lane its quad's sum.
  FORECHECK_INLINE Floats quad_sums(Floats v) {
    const auto plus = [](Floats a, Floats b) { return a + b; };
    return butterfly<4 % kLanes>(butterfly<1>(v, plus), plus);
  }

  void write(const Segment& segment) {
    static_assert(kLanes == 8 && kLevelBits<Type> == 8);
    Segment steps;
    for (int v = 0; v < kSegmentVectors; v++) {
      const Floats shares = segment.vectors[v] * (1 / kMaxQuadSum);
      steps.vectors[v] = max_of(quad_sums(max_of(shares, Floats{})), quad_sums(max_of(-shares, Floats{})));
    }
    scale = steps.abs_max() / kMaxMultiple + segment.nan_check();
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
    start = -Type::kZeroPoint * reduce_sum(total);
  }
};
