// Vector types and helpers, in the vector extensions of GCC and Clang. An instruction set defines kLanes, kStreams and
// its tile sizes, includes this file, and adds the few operations that the extensions cannot express.
#pragma once

#define FORECHECK_INLINE static inline __attribute__((always_inline))
// Unrolling changes no result and takes most of the compile time, so the emulated builds of the tests turn it off.
#ifndef FORECHECK_UNROLL
#define FORECHECK_UNROLL _Pragma("GCC unroll 32")
#endif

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

// A prefetch never faults, so the address need not be valid.
FORECHECK_INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2); }

// Subtracting zero keeps the sign of a zero, so it compiles to a bare broadcast.
FORECHECK_INLINE Floats splat(float value) { return value - Floats{}; }
FORECHECK_INLINE Ints splat(int32_t value) { return value - Ints{}; }

template <class T>
FORECHECK_INLINE constexpr T min_of(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FORECHECK_INLINE constexpr T max_of(T a, T b) {
  return a > b ? a : b;
}

FORECHECK_INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
FORECHECK_INLINE Ints truncate(Floats v) { return __builtin_convertvector(v, Ints); }
FORECHECK_INLINE Floats magnitude(Floats v) { return Floats(Words(v) & 0x7fffffffu); }

// A pair is two signed 16-bit numbers in one lane.
FORECHECK_INLINE int32_t pair_of(int low, int high) { return int32_t(uint16_t(low) | uint32_t(high) << 16); }
FORECHECK_INLINE Ints pair_half(Ints pairs, int which) { return (which ? pairs : Ints(Words(pairs) << 16)) >> 16; }

// Calls `body(r, v)` for each of a tile's rows and output vectors.
template <int kRows, int kVectors = kTileVectors, class Body>
FORECHECK_INLINE void for_tile(const Body& body) {
  FORECHECK_UNROLL
  for (int r = 0; r < kRows; r++) {
    FORECHECK_UNROLL
    for (int v = 0; v < kVectors; v++) body(r, v);
  }
}

// Calls `body` with `value`, which lies from kLeast to kMost, as a compile-time constant.
template <int kLeast, int kMost, class Body>
FORECHECK_INLINE void dispatch_constant(int value, const Body& body) {
  if constexpr (kMost > kLeast)
    if (value < kMost) return dispatch_constant<kLeast, kMost - 1>(value, body);
  body(std::integral_constant<int, kMost>());
}

// Besides conversions, an instruction set supplies `lookup_bytes`, which maps each byte below 16 through a table that
// repeats every 16 bytes, and `add_pair_products`, which adds the dot product of two pairs to each lane. This function
// is the fallback for that.
FORECHECK_INLINE Ints add_pair_products_by_half(Ints sum, Ints a, Ints b) {
  return sum + pair_half(a, 0) * pair_half(b, 0) + pair_half(a, 1) * pair_half(b, 1);
}

// An instruction set has two dot products, whose `add` adds 4 weights times 4 signed inputs to each lane of a partial
// sum. Dot8Bit takes 8-bit weights offset by its kZeroPoint, and DotLowBit unsigned weights of up to 7 bits. `add_run`
// adds a partial sum to a 32-bit total. `add_scaled` first scales it by a `multiplier`, made from half of a pair, and
// needs kScaledProducts of every 4 products to add up within 16 bits. This base is for 32-bit partial sums.
struct Int32Sums {
  using PartialSum = Ints;
  static constexpr bool kSumsIn16Bits = false, kUsesQuads = false;
  static constexpr int kScaledProducts = 0;
  FORECHECK_INLINE Ints add_run(Ints sum, Ints partial) { return sum + partial; }
  FORECHECK_INLINE Ints multiplier(Ints pairs, int which) { return pair_half(pairs, which); }
  FORECHECK_INLINE Ints add_scaled(Ints sum, Ints partial, Ints multiplier) { return sum + partial * multiplier; }
};

// The base of a dot product whose lanes each hold two 16-bit partial sums.
struct Int16Sums {
  using PartialSum = UnsignedShorts;
  static constexpr bool kSumsIn16Bits = true, kUsesQuads = false;
  static constexpr int kScaledProducts = 2;

  FORECHECK_INLINE Ints multiplier(Ints pairs, int which) {
    Shorts both;
    FORECHECK_UNROLL
    for (int i = 0; i < 2 * kLanes; i++) both[i] = Shorts(pairs)[i / 2 * 2 + which];
    return Ints(both);
  }
};
