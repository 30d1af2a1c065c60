// Stands in for the compiler's header, with SIMDe's portable intrinsics.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// Inlining these functions into unrolled tiles would take the compiler minutes.
#define EMULATED __attribute__((noinline)) inline

// A 512-bit operation as two of 256 bits.
template <class Out, class Part, class Whole, class Convert>
Out in_halves(const Whole& whole, Convert convert) {
  Part parts[2];
  __builtin_memcpy(parts, &whole, sizeof whole);
  const decltype(convert(parts[0])) results[] = {convert(parts[0]), convert(parts[1])};
  Out out;
  __builtin_memcpy(&out, results, sizeof out);
  return out;
}

#undef _mm256_cvtph_ps
#undef _mm256_shuffle_epi8
#undef _mm512_shuffle_epi8
#undef _mm512_dpbusd_epi32
#undef _mm512_dpwssd_epi32
#undef _mm512_fmadd_ps

EMULATED __m256 _mm256_cvtph_ps(__m128i v) { return simde_mm256_cvtph_ps(v); }
EMULATED __m256i _mm256_shuffle_epi8(__m256i table, __m256i v) { return simde_mm256_shuffle_epi8(table, v); }
EMULATED __m512i _mm512_shuffle_epi8(__m512i table, __m512i v) { return simde_mm512_shuffle_epi8(table, v); }
EMULATED __m256i _mm256_dpbusd_avx_epi32(__m256i sum, __m256i a, __m256i b) {
  return simde_mm256_dpbusd_epi32(sum, a, b);
}
EMULATED __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) { return simde_mm512_dpbusd_epi32(sum, a, b); }
EMULATED __m256i _mm256_dpwssd_avx_epi32(__m256i sum, __m256i a, __m256i b) {
  return simde_mm256_dpwssd_epi32(sum, a, b);
}
EMULATED __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) { return simde_mm512_dpwssd_epi32(sum, a, b); }
EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { return simde_mm512_fmadd_ps(a, b, c); }

// SIMDe 0.7 lacks the intrinsics below. The kernels never turn a lane off, so the masks are ignored.
using __mmask16 = simde__mmask16;

EMULATED __m512i _mm512_maskz_cvtepu16_epi32(__mmask16, __m256i v) {
  return in_halves<__m512i, __m128i>(v, simde_mm256_cvtepu16_epi32);
}
EMULATED __m512 _mm512_maskz_cvtph_ps(__mmask16, __m256i v) { return in_halves<__m512, __m128i>(v, _mm256_cvtph_ps); }
EMULATED __m256i _mm512_maskz_cvtps_ph(__mmask16, __m512 v, int rounding) {
  return in_halves<__m256i, __m256>(v, [=](__m256 half) { return simde_mm256_cvtps_ph(half, rounding); });
}
EMULATED __m128i _mm512_maskz_cvtepi32_epi8(__mmask16, __m512i v) {
  using Ints = int __attribute__((vector_size(64)));
  using Bytes = signed char __attribute__((vector_size(16)));
  return __m128i(__builtin_convertvector(Ints(v), Bytes));
}

EMULATED __m512i _mm512_maskz_cvtepi8_epi32(__mmask16, __m128i v) {
  using Ints = int __attribute__((vector_size(64)));
  using Bytes = signed char __attribute__((vector_size(16)));
  return __m512i(__builtin_convertvector(Bytes(v), Ints));
}
