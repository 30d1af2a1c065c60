// Reductions, exp and the float formats, built on an instruction set's primitives.
#pragma once

constexpr float kInfinity = __builtin_huge_valf();

FORECHECK_INLINE int divide_up(int count, int unit) { return (count + unit - 1) / unit; }

FORECHECK_INLINE Ints lane_indices() {
  Ints numbers;
  for (int lane = 0; lane < kLanes; lane++) numbers[lane] = lane;
  return numbers;
}

// Returns `v` in the first `count` lanes, and `otherwise` in the rest.
FORECHECK_INLINE Floats mask_tail(Floats v, int count, float otherwise) {
  return lane_indices() < count ? v : splat(otherwise);
}

// Combines each lane with the lane whose index differs in the bit kSpan.
template <int kSpan, class Vector, class Combine>
FORECHECK_INLINE Vector butterfly(Vector v, Combine combine) {
  Vector opposite;
  FORECHECK_UNROLL
  for (int lane = 0; lane < kLanes; lane++) opposite[lane] = v[lane ^ kSpan];
  return combine(v, opposite);
}

// Combines all lanes in a tree, half against half.
template <int kSpan = kLanes / 2, class Vector, class Combine>
FORECHECK_INLINE auto reduce(Vector v, Combine combine) {
  v = butterfly<kSpan>(v, combine);
  if constexpr (kSpan > 1) return reduce<kSpan / 2>(v, combine);
  return +v[0];
}

FORECHECK_INLINE float reduce_max(Floats v) {
  return reduce(v, [](Floats a, Floats b) { return max_of(a, b); });
}

template <class Vector>
FORECHECK_INLINE auto reduce_sum(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return a + b; });
}

// A sum across lanes has 16 accumulators at any vector width, so that instruction sets agree to the bit.
constexpr int kSumLanes = 16, kSumVectors = kSumLanes / kLanes;

FORECHECK_INLINE float total_of(Floats (&sums)[kSumVectors]) {
  for (int span = kSumVectors / 2; span > 0; span /= 2)
    for (int v = 0; v < span; v++) sums[v] += sums[v + span];
  return reduce_sum(sums[0]);
}

// Sums `term(i)[lane]` over the elements i + lane < count.
template <class Term>
FORECHECK_INLINE float ordered_sum(int count, Term term) {
  Floats sums[kSumVectors] = {};
  int i = 0;
  while (i + kSumLanes <= count) {
    FORECHECK_UNROLL
    for (int v = 0; v < kSumVectors; v++, i += kLanes) sums[v] += term(i);
  }
  for (int v = 0; i < count; v++, i += kLanes) sums[v] += mask_tail(term(i), count - i, 0);
  return total_of(sums);
}

// Computes e^x for x <= 0, within 2 ulp. Results below e^-69 become zero, since subnormals slow later products.
FORECHECK_INLINE Floats exp_negative(Floats x) {
  constexpr float kRounder = 0x1.8p23f, kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  const Floats shifted = mul_add(x, splat(0x1.715476p0f), splat(kRounder)), exponent = shifted - kRounder;
  const Floats rest = mul_add(exponent, splat(-kLn2Low), mul_add(exponent, splat(-kLn2High), x));
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};
  Floats series = splat(1 / 5040.f);
  FORECHECK_UNROLL
  for (float coefficient : kTaylor) series = mul_add(series, rest, splat(coefficient));
  const Floats power = Floats((Words(shifted) + 127u) << 23);
  return x < -69.f ? Floats{} : series * power;
}

// Rounds to the nearest integer, halves away from zero, as C's roundf does.
FORECHECK_INLINE Ints round_away(Floats v) {
  return truncate(v + Floats((Words(v) & 0x80000000u) | Words(splat(0x1.fffffep-2f))));
}

// F32, F16 and BF16 convert between a vector of floats and their format in memory.
struct F32 {
  using Element = float;
  FORECHECK_INLINE Floats read(const void* source) { return load<Floats>(source); }
  FORECHECK_INLINE void write(Element* target, Floats v) { store(target, v); }
};

struct F16 {
  using Element = Half;
  FORECHECK_INLINE Floats read(const void* source) { return from_f16(load<Halves>(source)); }
  FORECHECK_INLINE void write(Element* target, Floats v) { store(target, to_f16(v)); }
};

struct BF16 {
  using Element = Half;
  FORECHECK_INLINE Floats read(const void* source) { return Floats(widen(load<Halves>(source)) << 16); }
  FORECHECK_INLINE void write(Element* target, Floats v) {
    const Words bits = Words(v);
    store(target, __builtin_convertvector((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16, Halves));
  }
};
