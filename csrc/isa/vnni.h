// The dot products of a path with VNNI, which must first define `add_byte_products` and `add_pair_products`.
#pragma once

// vpdpbusd takes unsigned weights, hence the zero point.
struct Dot8Bit : Int32Sums {
  static constexpr int kZeroPoint = 128;
  FORECHECK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) { return add_byte_products(sum, weights, inputs); }
};

// Scaling only the low half of a sum takes one instruction, where the whole would take three on Intel's cores.
struct DotLowBit : Dot8Bit {
  static constexpr int kScaledProducts = 4;
  FORECHECK_INLINE Ints multiplier(Ints pairs, int which) { return which ? Ints(Words(pairs) >> 16) : pairs & 0xffff; }
  FORECHECK_INLINE Ints add_scaled(Ints sum, Ints partial, Ints multiplier) {
    return add_pair_products(sum, partial, multiplier);
  }
};
