// AVX-VNNI, the 256-bit dot product: Alder Lake and later, which have no AVX-512.
#include <immintrin.h>

#include "kernels/kernels.h"

namespace forecheck::avxvnni {

constexpr char kName[] = "avxvnni";
constexpr bool kUsesWinograd = false;

#include "isa/x86_256.h"

// The instruction wants unsigned weights.
struct ByteDot : WideSums {
  static constexpr int kZero = 128;
  FORECHECK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
#if defined(__AVXVNNI__) && !defined(__clang__)
    // As an intrinsic, GCC copies the sum to another register before and after.
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
    return sum;
#else
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(weights), __m256i(inputs)));
#endif
  }
};

using SmallDot = ByteDot;

#include "kernels/table.h"

}  // namespace forecheck::avxvnni
