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

struct SmallDot : NarrowSums {
  FORECHECK_INLINE UnsignedShorts add(UnsignedShorts partial, Ints weights, Ints inputs) {
    return pinned(partial + UnsignedShorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs))));
  }
  FORECHECK_INLINE Ints end(Ints sum, UnsignedShorts partial, Ints multiples = splat(0x10001)) {
    return pinned(sum + Ints(_mm256_madd_epi16(__m256i(partial), __m256i(multiples))));
  }
};

// QuadInput's levels keep two steps from overflowing: 5 instructions, where moving signs would take 8.
struct ByteDot : SmallDot {
  static constexpr int kZero = 128;
  static constexpr bool kByQuads = true;
  static constexpr int steps(int) { return 2; }
};

#include "kernels/table.h"

}  // namespace forecheck::avx2
