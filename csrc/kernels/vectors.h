// Vector types in the compiler's own notation. An instruction set defines kLanes, kStreams and its tile sizes,
// includes this file, and adds the few operations that the notation cannot express.
#pragma once

#define FORECHECK_INLINE static inline __attribute__((always_inline))
#define FORECHECK_UNROLL _Pragma("GCC unroll 32")

constexpr int kStripRows = kTileVectors * kLanes;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class T>
FORECHECK_INLINE T load(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
FORECHECK_INLINE void store(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof value);
}

// The address need not be valid.
FORECHECK_INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2); }

// Subtracting zero keeps the sign of a zero, so it compiles to a bare broadcast.
FORECHECK_INLINE Floats splat(float value) { return value - Floats{}; }
FORECHECK_INLINE Ints splat(int32_t value) { return value - Ints{}; }

template <class T>
FORECHECK_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FORECHECK_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

FORECHECK_INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
FORECHECK_INLINE Ints truncate(Floats v) { return __builtin_convertvector(v, Ints); }
FORECHECK_INLINE Floats magnitude(Floats v) { return Floats(Words(v) & 0x7fffffffu); }

// A pair is two signed 16-bit numbers in one lane.
FORECHECK_INLINE int32_t pair_of(int low, int high) { return int32_t(uint16_t(low) | uint32_t(high) << 16); }
FORECHECK_INLINE Ints half(Ints pairs, int which) { return (which ? pairs : Ints(Words(pairs) << 16)) >> 16; }

// Calls `body(r, v)` for each of a tile's rows and output vectors.
template <int kRows, int kVectors = kTileVectors, class Body>
FORECHECK_INLINE void for_tile(const Body& body) {
  FORECHECK_UNROLL
  for (int r = 0; r < kRows; r++) {
    FORECHECK_UNROLL
    for (int v = 0; v < kVectors; v++) body(r, v);
  }
}

// Calls `body` with `value` as a constant, which lies from kLeast to kMost.
template <int kLeast, int kMost, class Body>
FORECHECK_INLINE void with_constant(int value, const Body& body) {
  if constexpr (kMost > kLeast)
    if (value < kMost) return with_constant<kLeast, kMost - 1>(value, body);
  body(std::integral_constant<int, kMost>());
}

// Besides conversions, an instruction set has `look_up`, which replaces each byte below 16 by that of a table that
// repeats every 16 bytes, and `gather`. This serves one that has no instruction for the second.
FORECHECK_INLINE Words gather_by_lane(const uint32_t* table, Words indices) {
  for (int lane = 0; lane < kLanes; lane++) indices[lane] = table[indices[lane]];
  return indices;
}

// Likewise, `add_pair_products` adds the products of the halves of two pairs to each lane.
FORECHECK_INLINE Ints add_pair_products_by_half(Ints sum, Ints a, Ints b) {
  return sum + half(a, 0) * half(b, 0) + half(a, 1) * half(b, 1);
}

// An instruction set has two dot products, which `add` the products of 4 weights and 4 signed inputs
// to each lane of a partial sum: ByteDot for 8-bit weights, of which kZero stands for 0, and SmallDot for unsigned
// weights of up to 7 bits. A partial sum ends in a 32-bit one: as it is with `add_run`, or with `add_scaled` times a
// `multiplier`, which is made from half of a pair. For that, kScaledProducts of each 4 must add up within 16 bits.
struct WideSums {
  using Partial = Ints;
  static constexpr bool kIsNarrow = false, kByQuads = false;
  static constexpr int kScaledProducts = 0;
  FORECHECK_INLINE Ints add_run(Ints sum, Ints partial) { return sum + partial; }
  FORECHECK_INLINE Ints multiplier(Ints pairs, int which) { return half(pairs, which); }
  FORECHECK_INLINE Ints add_scaled(Ints sum, Ints partial, Ints multiplier) { return sum + partial * multiplier; }
};

// A lane holds two 16-bit sums.
struct NarrowSums {
  using Partial = UnsignedShorts;
  static constexpr bool kIsNarrow = true, kByQuads = false;
  static constexpr int kScaledProducts = 2;

  FORECHECK_INLINE Ints multiplier(Ints pairs, int which) {
    Shorts both;
    FORECHECK_UNROLL
    for (int i = 0; i < 2 * kLanes; i++) both[i] = Shorts(pairs)[i / 2 * 2 + which];
    return Ints(both);
  }
};
