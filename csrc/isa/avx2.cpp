// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <immintrin.h>

#include "kernels/kernels.h"

namespace forecheck::avx2 {

constexpr char kName[] = "avx2";
constexpr int kLanes = 8;
// Tiles are as large as 16 registers allow.
constexpr int kQuantTileRows = 4;
constexpr int kFloatTileRows = 6;
constexpr int kAttentionVectors = 2;

#include "kernels/vectors.h"

FORECHECK_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FORECHECK_INLINE Words widen(Halves v) { return Words(_mm256_cvtepu16_epi32(__m128i(v))); }
FORECHECK_INLINE Floats from_f16(Halves v) { return _mm256_cvtph_ps(__m128i(v)); }
FORECHECK_INLINE Halves to_f16(Floats v) { return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

FORECHECK_INLINE void store_bytes(void* target, Ints v) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
  _mm_storeu_si64(target, _mm_packs_epi16(shorts, shorts));
}

FORECHECK_INLINE Ints add_pairs(__m256i shorts) { return Ints(_mm256_madd_epi16(shorts, _mm256_set1_epi16(1))); }

// Stops GCC from regrouping a chain of sums, which spills registers.
FORECHECK_INLINE Ints pinned(Ints v) {
  asm("" : "+x"(v));
  return v;
}

// The weight's sign moves to the input, so a pair of products stays below the 16-bit saturation.
struct ByteDot {
  static constexpr int kStoredOffset = 0;
  static int32_t start(int32_t) { return 0; }
  FORECHECK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
    const __m256i signed_inputs = _mm256_sign_epi8(__m256i(inputs), __m256i(weights));
    return pinned(sum + add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(weights)), signed_inputs)));
  }
  FORECHECK_INLINE Ints finish(Ints sum) { return sum; }
};

// A whole block sums in two 16-bit halves, each of which carries half the offset's correction.
struct NibbleDot {
  static constexpr int kStoredOffset = 8;
  static int32_t start(int32_t input_sum) { return int32_t(uint16_t(-4 * input_sum) * 0x10001u); }
  FORECHECK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
    return pinned(Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)))));
  }
  FORECHECK_INLINE Ints finish(Ints sum) { return add_pairs(__m256i(sum)); }
};

#include "kernels/table.h"

}  // namespace forecheck::avx2
