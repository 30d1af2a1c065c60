// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <immintrin.h>

#include "kernels/kernels.h"

namespace forecheck::avx2 {

constexpr char kName[] = "avx2";
constexpr bool kUsesWinograd = false;

#include "isa/x86_256.h"

// Stops GCC from regrouping a chain of sums, which spills registers.
template <class Vector>
FORECHECK_INLINE Vector pinned(Vector v) {
  asm("" : "+x"(v));
  return v;
}

FORECHECK_INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
  return pinned(sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))));
}

struct SmallDot : NarrowSums {
  FORECHECK_INLINE UnsignedShorts add(UnsignedShorts partial, Ints weights, Ints inputs) {
    return pinned(partial + UnsignedShorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs))));
  }
  FORECHECK_INLINE Ints add_scaled(Ints sum, UnsignedShorts partial, Ints multiplier) {
    return add_pair_products(sum, Ints(partial), multiplier);
  }
  FORECHECK_INLINE Ints add_run(Ints sum, UnsignedShorts partial) { return add_scaled(sum, partial, splat(0x10001)); }
};

// QuadInput's levels keep two steps from overflowing: 5 instructions, where moving signs would take 8.
struct ByteDot : SmallDot {
  static constexpr int kZero = 128;
  static constexpr bool kByQuads = true;
};

#include "kernels/table.h"

}  // namespace forecheck::avx2
