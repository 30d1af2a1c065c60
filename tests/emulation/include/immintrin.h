// Wraps the compiler's header, so that the AVX-512 and VNNI intrinsics of the kernels run on a CPU with only AVX2.
// SIMDe supplies the dot products. A 512-bit operation is two of 256 bits.
#pragma once

#include_next <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>

namespace emulated {

// Applies `operation` to the low halves of the vectors, and then to their high halves.
template <class Out, class Half, class Operation, class... Vectors>
Out in_halves(Operation operation, const Vectors&... vectors) {
  const auto half = [&](int index) { return operation(reinterpret_cast<const Half*>(&vectors)[index]...); };
  const decltype(half(0)) results[] = {half(0), half(1)};
  return __builtin_bit_cast(Out, results);
}

// Inlining these functions into every tile would take the compiler minutes.
#define EMULATED __attribute__((noinline)) inline

EMULATED __m256i dpbusd_256(__m256i sum, __m256i a, __m256i b) { return simde_mm256_dpbusd_epi32(sum, a, b); }
EMULATED __m256i dpwssd_256(__m256i sum, __m256i a, __m256i b) { return simde_mm256_dpwssd_epi32(sum, a, b); }
EMULATED __m512i dpbusd(__m512i sum, __m512i a, __m512i b) {
  return in_halves<__m512i, __m256i>(dpbusd_256, sum, a, b);
}
EMULATED __m512i dpwssd(__m512i sum, __m512i a, __m512i b) {
  return in_halves<__m512i, __m256i>(dpwssd_256, sum, a, b);
}
EMULATED __m512 fmadd(__m512 a, __m512 b, __m512 c) { return in_halves<__m512, __m256>(_mm256_fmadd_ps, a, b, c); }
EMULATED __m512i shuffle(__m512i table, __m512i v) {
  return in_halves<__m512i, __m256i>(_mm256_shuffle_epi8, table, v);
}

// The kernels never turn a lane off, so the masks are ignored.
EMULATED __m512i widen_shorts(__mmask16, __m256i v) { return in_halves<__m512i, __m128i>(_mm256_cvtepu16_epi32, v); }
EMULATED __m512 from_f16(__mmask16, __m256i v) { return in_halves<__m512, __m128i>(_mm256_cvtph_ps, v); }

template <int kRounding>
EMULATED __m256i to_f16(__mmask16, __m512 v) {
  return in_halves<__m256i, __m256>([](__m256 half) { return _mm256_cvtps_ph(half, kRounding); }, v);
}

using Ints = int __attribute__((vector_size(64)));
using Bytes = signed char __attribute__((vector_size(16)));

EMULATED __m128i narrow_to_bytes(__mmask16, __m512i v) { return __m128i(__builtin_convertvector(Ints(v), Bytes)); }
EMULATED __m512i widen_bytes(__mmask16, __m128i v) { return __m512i(__builtin_convertvector(Bytes(v), Ints)); }

}  // namespace emulated

#undef _mm512_maskz_cvtps_ph

#define _mm256_dpbusd_avx_epi32 emulated::dpbusd_256
#define _mm256_dpwssd_avx_epi32 emulated::dpwssd_256
#define _mm512_dpbusd_epi32 emulated::dpbusd
#define _mm512_dpwssd_epi32 emulated::dpwssd
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_shuffle_epi8 emulated::shuffle
#define _mm512_maskz_cvtepu16_epi32 emulated::widen_shorts
#define _mm512_maskz_cvtepi8_epi32 emulated::widen_bytes
#define _mm512_maskz_cvtepi32_epi8 emulated::narrow_to_bytes
#define _mm512_maskz_cvtph_ps emulated::from_f16
#define _mm512_maskz_cvtps_ph(mask, v, rounding) emulated::to_f16<rounding>(mask, v)
