// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <immintrin.h>

#include "kernels/kernels.h"

namespace forecheck::avx2 {

constexpr char kName[] = "avx2";

#include "isa/x86_256.h"

FORECHECK_INLINE Ints add_pairs(__m256i shorts) { return Ints(_mm256_madd_epi16(shorts, _mm256_set1_epi16(1))); }

// Stops GCC from regrouping a chain of sums, which spills registers.
FORECHECK_INLINE Ints pinned(Ints v) {
  asm("" : "+x"(v));
  return v;
}

// The weight's sign moves to the input, so a pair of products stays below the 16-bit saturation.
struct ByteDot : WideSums {
  static constexpr int kZero = 0;
  FORECHECK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
    const __m256i signed_inputs = _mm256_sign_epi8(__m256i(inputs), __m256i(weights));
    return pinned(sum + add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(weights)), signed_inputs)));
  }
};

struct SmallDot : NarrowSums {
  FORECHECK_INLINE Ints add(Ints partial, Ints weights, Ints inputs) {
    return pinned(Ints(_mm256_add_epi16(__m256i(partial), _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)))));
  }
  FORECHECK_INLINE Ints end(Ints sum, Ints partial) { return sum + add_pairs(__m256i(partial)); }
};

#include "kernels/table.h"

}  // namespace forecheck::avx2
